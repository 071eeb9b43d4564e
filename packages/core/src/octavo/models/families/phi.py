from typing import Any

from octavo.models.reading import biases, decoder_spec, layer_norm, rope_layers
from octavo.models.spec import DecoderSpec, WeightNames


def phi(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        norm=layer_norm(config.layer_norm_eps),
        gated_mlp=False,
        parallel=True,
        **biases(True),
        head_bias=True,
        names=WeightNames(
            final_norm="model.final_layernorm",
            q_norm="self_attn.q_layernorm" if config.qk_layernorm else None,
            k_norm="self_attn.k_layernorm" if config.qk_layernorm else None,
            attention_out="self_attn.dense",
            mlp_norm=None,
            mlp_in=("mlp.fc1",),
            mlp_out="mlp.fc2",
        ),
    )


def phi3(config: Any) -> DecoderSpec:
    return decoder_spec(
        config,
        layers=rope_layers(config, config.sliding_window),
        names=WeightNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)),
    )
