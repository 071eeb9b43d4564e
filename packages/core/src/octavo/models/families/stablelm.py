from typing import Any

from octavo.models.reading import decoder_spec, layer_norm
from octavo.models.spec import DecoderSpec, WeightNames


def stablelm(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        norm=layer_norm(config.layer_norm_eps),
        parallel=config.use_parallel_residual,
        qk_norm="per_head",
        qkv_bias=config.use_qkv_bias,
        names=WeightNames(
            q_norm="self_attn.q_layernorm.norms.{}" if config.qk_layernorm else None,
            k_norm="self_attn.k_layernorm.norms.{}" if config.qk_layernorm else None,
            mlp_norm=None if config.use_parallel_residual else "post_attention_layernorm",
        ),
    )
