"""All that an `octavo.models` plugin imports. docs/models.md shows how to write one."""

from octavo.models.reading import (
    activation,
    alibi_slopes,
    decoder_spec,
    layer_norm,
    plain_layers,
    require,
    rope_layers,
)
from octavo.models.rope import Rope
from octavo.models.spec import DecoderSpec, LayerSpec, NormSpec, WeightNames
from octavo_backend import AttentionOptions

__all__ = [
    "AttentionOptions",
    "DecoderSpec",
    "LayerSpec",
    "NormSpec",
    "Rope",
    "WeightNames",
    "activation",
    "alibi_slopes",
    "decoder_spec",
    "layer_norm",
    "plain_layers",
    "require",
    "rope_layers",
]
