from typing import Any

from octavo.models.reading import decoder_spec
from octavo.models.spec import DecoderSpec, NormSpec, WeightNames


def olmo(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        norm=NormSpec(1e-5, centered=True, weight=False),
        qkv_limit=config.clip_qkv,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
    )


def olmo2(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        qk_norm="whole",
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        names=WeightNames(
            attention_norm=None,
            q_norm="self_attn.q_norm",
            k_norm="self_attn.k_norm",
            attention_out_norm="post_attention_layernorm",
            mlp_norm=None,
            mlp_out_norm="post_feedforward_layernorm",
        ),
    )
