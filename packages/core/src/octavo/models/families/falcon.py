from dataclasses import replace
from typing import Any

from octavo.models.families.bloom import NAMES
from octavo.models.reading import (
    activation,
    alibi_slopes,
    biases,
    decoder_spec,
    head_size,
    layer_norm,
    plain_layers,
    require,
    rope_layers,
)
from octavo.models.spec import DecoderSpec


def falcon(config: Any) -> DecoderSpec:
    names, new = NAMES, config.new_decoder_architecture
    if new:
        require(config, parallel_attn=True)
    if new and config.num_ln_in_parallel_attn != 1:
        names = replace(names, attention_norm="ln_attn", mlp_norm="ln_mlp")
    elif config.parallel_attn:
        names = replace(names, mlp_norm=None)
    # Falcon scales its ALiBi with the scores.
    slopes = tuple(slope * head_size(config) ** -0.5 for slope in alibi_slopes(config.num_attention_heads))
    return decoder_spec(
        config,
        mlp_size=config.ffn_hidden_size,
        kv_heads=config.num_kv_heads if new or not config.multi_query else 1,
        layers=plain_layers(config, slopes=slopes) if config.alibi else rope_layers(config),
        norm=layer_norm(config.layer_norm_epsilon),
        activation=activation(config.activation),
        gated_mlp=False,
        parallel=config.parallel_attn,
        **biases(config.bias),
        names=names,
    )
