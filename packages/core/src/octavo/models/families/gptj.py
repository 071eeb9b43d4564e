from typing import Any

from octavo.models.reading import activation, decoder_spec, head_size, layer_norm, plain_layers
from octavo.models.rope import Rope
from octavo.models.spec import DecoderSpec, WeightNames


def gptj(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        mlp_size=config.n_inner or 4 * config.n_embd,
        kv_heads=config.n_head,
        layers=plain_layers(config, Rope(config.rotary_dim or head_size(config), 10000, interleaved=True)),
        norm=layer_norm(config.layer_norm_epsilon),
        activation=activation(config.activation_function),
        gated_mlp=False,
        parallel=True,
        mlp_bias=True,
        head_bias=True,
        names=WeightNames(
            embedding="transformer.wte",
            final_norm="transformer.ln_f",
            layer="transformer.h.{}",
            attention_norm="ln_1",
            qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
            attention_out="attn.out_proj",
            mlp_norm=None,
            mlp_in=("mlp.fc_in",),
            mlp_out="mlp.fc_out",
        ),
    )
