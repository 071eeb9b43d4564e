"""Command R."""

from dataclasses import replace
from typing import Any

from octavo.models.reading import (
    decoder_spec,
    layer_norm,
    rope_layers,
)
from octavo.models.spec import DecoderSpec, WeightNames


def cohere(config: Any) -> DecoderSpec:
    normed = getattr(config, "use_qk_norm", False)
    return decoder_spec(
        config,
        layers=rope_layers(config, interleaved=True),
        norm=layer_norm(config.layer_norm_eps, bias=False),
        parallel=True,
        qk_norm="per_head",
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        logit_scale=config.logit_scale,
        names=WeightNames(
            q_norm="self_attn.q_norm" if normed else None,
            k_norm="self_attn.k_norm" if normed else None,
            mlp_norm=None,
        ),
    )


def cohere2(config: Any) -> DecoderSpec:
    """Only its sliding layers have positions."""
    layers = rope_layers(config, config.sliding_window, interleaved=True)
    layers = tuple(layer if layer.attention.window else replace(layer, rope=None) for layer in layers)
    return replace(cohere(config), layers=layers)
