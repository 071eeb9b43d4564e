"""Llama, and the families that differ from it in a detail."""

from dataclasses import replace
from typing import Any

from octavo.models.reading import (
    decoder_spec,
    rope_layers,
)
from octavo.models.spec import DecoderSpec


def llama(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    return decoder_spec(config, qkv_bias=bias, attention_out_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: Any) -> DecoderSpec:
    return decoder_spec(config, layers=rope_layers(config, config.sliding_window))


def granite(config: Any) -> DecoderSpec:
    return replace(
        llama(config),
        layers=rope_layers(config, scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
