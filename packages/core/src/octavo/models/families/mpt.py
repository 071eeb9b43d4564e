from typing import Any

from octavo.models.reading import alibi_slopes, decoder_spec, head_size, layer_norm, plain_layers, require
from octavo.models.spec import DecoderSpec, WeightNames


def mpt(config: Any) -> DecoderSpec:
    attention = config.attn_config
    require(attention, attn_type="multihead_attention", alibi=True, prefix_lm=False, qk_ln=False)
    require(config, no_bias=True, logit_scale=None)
    if config.norm_type != "layernorm":
        require(config, norm_type="low_precision_layernorm")
    return decoder_spec(
        config,
        mlp_size=int(config.expansion_ratio * config.d_model),
        kv_heads=config.n_heads,
        layers=plain_layers(
            config,
            scale=attention.softmax_scale or head_size(config) ** -0.5,
            slopes=alibi_slopes(config.n_heads, attention.alibi_bias_max),
        ),
        max_positions=config.max_seq_len,
        norm=layer_norm(config.layer_norm_epsilon, bias=False),
        activation="gelu",
        gated_mlp=False,
        qkv_limit=attention.clip_qkv,
        names=WeightNames(
            embedding="transformer.wte",
            final_norm="transformer.norm_f",
            layer="transformer.blocks.{}",
            attention_norm="norm_1",
            qkv=("attn.Wqkv",),
            attention_out="attn.out_proj",
            mlp_norm="norm_2",
            mlp_in=("ffn.up_proj",),
            mlp_out="ffn.down_proj",
        ),
    )
