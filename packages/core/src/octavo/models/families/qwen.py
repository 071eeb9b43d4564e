from dataclasses import replace
from typing import Any

from octavo.models.reading import (
    decoder_spec,
    rope_layers,
)
from octavo.models.spec import DecoderSpec, WeightNames


def qwen2(config: Any) -> DecoderSpec:
    return decoder_spec(config, layers=rope_layers(config, config.sliding_window), qkv_bias=True)


def qwen3(config: Any) -> DecoderSpec:
    return replace(
        qwen2(config),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        names=WeightNames(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
    )
