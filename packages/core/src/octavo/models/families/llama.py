"""Llama, and the families that differ from it in a detail."""

from dataclasses import replace
from typing import Any

from octavo.models.spec import DecoderSpec, WeightNames, activation
from octavo_backend import AttentionOptions


def llama(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    return replace(_plain(config), qkv_bias=bias, attention_out_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: Any) -> DecoderSpec:
    return _plain(config, [config.sliding_window] * config.num_hidden_layers)


def qwen2(config: Any) -> DecoderSpec:
    return replace(_plain(config, _windows(config)), qkv_bias=True)


def qwen3(config: Any) -> DecoderSpec:
    return replace(
        _plain(config, _windows(config)),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        names=WeightNames(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
    )


def _windows(config: Any) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def _plain(config: Any, windows: list[int | None] | None = None) -> DecoderSpec:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    windows = windows or [None] * config.num_hidden_layers
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        layers=tuple(AttentionOptions(head_size**-0.5, window) for window in windows),
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        activation=activation(config.hidden_act),
        tied_embeddings=config.tie_word_embeddings,
    )
