from typing import Any

from octavo.models.reading import biases, decoder_spec, layer_norm, rope_layers
from octavo.models.spec import DecoderSpec, WeightNames


def starcoder2(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        layers=rope_layers(config, config.sliding_window),
        norm=layer_norm(config.norm_epsilon),
        gated_mlp=False,
        **biases(config.use_bias),
        names=WeightNames(mlp_in=("mlp.c_fc",), mlp_out="mlp.c_proj"),
    )
