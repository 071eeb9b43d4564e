from dataclasses import replace
from typing import Any

from octavo.models.reading import (
    activation,
    decoder_spec,
    head_size,
    layer_norm,
    plain_layers,
    require,
    with_experts,
)
from octavo.models.rope import Rope
from octavo.models.spec import DecoderSpec, ExpertsSpec, WeightNames
from octavo_backend import Routing


def dbrx(config: Any) -> DecoderSpec:
    attention, ffn = config.attn_config, config.ffn_config
    require(ffn, moe_normalize_expert_weights=1)
    rope = Rope.read(config, head_size(config))
    if rope.kind == "default":
        rope = replace(rope, theta=getattr(attention, "rope_theta", rope.theta))
    spec = decoder_spec(
        config,
        mlp_size=ffn.ffn_hidden_size,
        kv_heads=attention.kv_n_heads,
        layers=plain_layers(config, rope),
        norm=layer_norm(1e-5, bias=False),
        activation=activation(ffn.ffn_act_fn.get("name", "silu")),
        qkv_limit=attention.clip_qkv,
        names=WeightNames(
            embedding="transformer.wte",
            final_norm="transformer.norm_f",
            layer="transformer.blocks.{}",
            attention_norm="norm_attn_norm.norm_1",
            qkv=("norm_attn_norm.attn.Wqkv",),
            attention_out="norm_attn_norm.attn.out_proj",
            mlp_norm="norm_attn_norm.norm_2",
        ),
    )
    experts = ExpertsSpec(
        count=ffn.moe_num_experts,
        size=ffn.ffn_hidden_size,
        routing=Routing(ffn.moe_top_k, normalize=ffn.moe_normalize_expert_weights is not None),
        router="ffn.router.layer",
        matrices=("ffn.experts.mlp.w1", "ffn.experts.mlp.v1", "ffn.experts.mlp.w2"),
        stacked=True,
    )
    return with_experts(spec, experts)
