from typing import Any

from octavo.models.reading import decoder_spec, layer_norm
from octavo.models.spec import DecoderSpec, WeightNames


def gpt_neox(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        kv_heads=config.num_attention_heads,
        norm=layer_norm(config.layer_norm_eps),
        gated_mlp=False,
        parallel=config.use_parallel_residual,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=True,
        names=WeightNames(
            embedding="gpt_neox.embed_in",
            final_norm="gpt_neox.final_layer_norm",
            head="embed_out",
            layer="gpt_neox.layers.{}",
            qkv=("attention.query_key_value",),
            qkv_by_group=True,
            attention_out="attention.dense",
            mlp_in=("mlp.dense_h_to_4h",),
            mlp_out="mlp.dense_4h_to_h",
        ),
    )
