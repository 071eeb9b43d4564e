"""The parts of a layer. They call nothing but the backend, so that it can capture a whole step."""

from dataclasses import dataclass

from torch import Tensor

from octavo.models.spec import DecoderSpec
from octavo_backend import Activation, Backend, Norm, PagedCache, Weight


@dataclass(frozen=True, kw_only=True)
class Attention:
    spec: DecoderSpec
    layer: int
    qkv: Weight
    q_norm: Norm | None
    k_norm: Norm | None
    rope: Tensor | None
    out: Weight

    def __call__(self, ops: Backend, x: Tensor, positions: Tensor, cache: PagedCache) -> Tensor:
        spec = self.spec
        heads = ops.linear(x, self.qkv).unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        if self.q_norm and self.k_norm:
            q, k = _norm_heads(ops, q, self.q_norm), _norm_heads(ops, k, self.k_norm)
        if spec.qkv_limit:
            for part in (q, k, v):
                ops.clamp(part, spec.qkv_limit)
        if self.rope is not None:
            ops.rope(q, positions, self.rope)
            ops.rope(k, positions, self.rope)
        x = cache.attend(self.layer, q, k, v, spec.layers[self.layer].attention)
        return ops.linear(x.flatten(1), self.out)


@dataclass(frozen=True, kw_only=True)
class Mlp:
    first: Weight
    second: Weight
    activation: Activation
    gated: bool

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        if self.gated:
            return ops.gated_mlp(x, self.first, self.second, self.activation)
        return ops.linear(ops.act(ops.linear(x, self.first), self.activation), self.second)


def _norm_heads(ops: Backend, x: Tensor, norm: Norm) -> Tensor:
    """The norm is as wide as one head, or as all of them."""
    return ops.norm(x.view(len(x), -1, norm.weight.shape[-1]), norm).view(x.shape)
