"""All that the one decoder needs to know about a family."""

from dataclasses import dataclass

from octavo_backend import Activation, AttentionOptions
from octavo_protocol import ErrorCode, OctavoError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Modules in the checkpoint, without `.weight`. A part whose name is None is not in the model."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None
    """Learned positions. A model without them uses RoPE."""
    final_norm: str = "model.norm"
    head: str = "lm_head"

    layer: str = "model.layers.{}"
    """The prefix of the names below."""
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    q_norm: str | None = None
    k_norm: str | None = None
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    transposed: bool = False
    """Whether a layer's matrices are stored as inputs by outputs."""


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[AttentionOptions, ...]
    max_positions: int
    norm_epsilon: float
    activation: Activation
    tied_embeddings: bool
    gated_mlp: bool = True
    layer_norm: bool = False
    """With a mean and a bias. Otherwise RMS norm."""
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    names: WeightNames = WeightNames()

    @property
    def parameters(self) -> int:
        """Of the matrices, which is nearly all."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = (3 if self.gated_mlp else 2) * self.mlp_size
        vocabulary = (1 if self.tied_embeddings else 2) * self.vocab_size
        return self.hidden_size * (len(self.layers) * (attention + mlp) + vocabulary)


def activation(name: str) -> Activation:
    """From transformers' name for it."""
    if name not in _ACTIVATIONS:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"the activation {name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}.",
        )
    return _ACTIVATIONS[name]
