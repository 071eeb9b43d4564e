from dataclasses import replace
from typing import Any

from octavo.models.reading import (
    alibi_slopes,
    biases,
    decoder_spec,
    layer_norm,
    plain_layers,
    require,
)
from octavo.models.spec import DecoderSpec, WeightNames

NAMES = WeightNames(
    embedding="transformer.word_embeddings",
    final_norm="transformer.ln_f",
    layer="transformer.h.{}",
    qkv=("self_attention.query_key_value",),
    qkv_by_group=True,
    attention_out="self_attention.dense",
    mlp_in=("mlp.dense_h_to_4h",),
    mlp_out="mlp.dense_4h_to_h",
)


def bloom(config: Any) -> DecoderSpec:
    require(config, apply_residual_connection_post_layernorm=False, slow_but_exact=False)
    return decoder_spec(
        config,
        mlp_size=4 * config.hidden_size,
        kv_heads=config.n_head,
        layers=plain_layers(config, slopes=alibi_slopes(config.n_head)),
        max_positions=getattr(config, "seq_length", None) or 2048,
        norm=layer_norm(config.layer_norm_epsilon),
        activation="gelu_tanh",
        gated_mlp=False,
        **biases(True),
        names=replace(NAMES, embedding_norm="transformer.word_embeddings_layernorm"),
    )
