from typing import Any

from octavo.models.spec import DecoderSpec, WeightNames, activation
from octavo_backend import AttentionOptions

_NAMES = WeightNames(
    embedding="transformer.wte",
    positions="transformer.wpe",
    final_norm="transformer.ln_f",
    layer="transformer.h.{}",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
)


def gpt2(config: Any) -> DecoderSpec:
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    divisors = [layer + 1 if config.scale_attn_by_inverse_layer_idx else 1 for layer in range(config.n_layer)]
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        layers=tuple(AttentionOptions(scale / divisor) for divisor in divisors),
        max_positions=config.n_positions,
        norm_epsilon=config.layer_norm_epsilon,
        activation=activation(config.activation_function),
        tied_embeddings=config.tie_word_embeddings,
        gated_mlp=False,
        layer_norm=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        names=_NAMES,
    )
