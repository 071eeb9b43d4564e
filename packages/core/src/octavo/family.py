"""All that an `octavo.models` plugin imports. docs/models.md shows how to write one."""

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
    unsupported,
    with_experts,
)
from octavo.models.rope import Rope
from octavo.models.spec import DecoderSpec, ExpertsSpec, LatentSpec, LayerSpec, NormSpec, WeightNames
from octavo_backend import AttentionOptions, Routing

__all__ = [
    "AttentionOptions",
    "DecoderSpec",
    "ExpertsSpec",
    "LatentSpec",
    "LayerSpec",
    "NormSpec",
    "Rope",
    "Routing",
    "WeightNames",
    "activation",
    "alibi_slopes",
    "biases",
    "decoder_spec",
    "head_size",
    "layer_norm",
    "plain_layers",
    "require",
    "rope_layers",
    "unsupported",
    "with_experts",
]
