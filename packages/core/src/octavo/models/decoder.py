"""The one decoder. It calls nothing but the backend, so that a backend can capture a whole step."""

from dataclasses import dataclass

from torch import Tensor

from octavo.models.spec import DecoderSpec
from octavo_backend import Backend, Norm, PagedCache, Weight


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Weight
    q_norm: Norm | None
    k_norm: Norm | None
    attention_out: Weight
    mlp_norm: Norm
    mlp_in: Weight
    mlp_out: Weight


@dataclass(frozen=True, kw_only=True)
class Decoder:
    spec: DecoderSpec
    backend: Backend
    embedding: Weight
    positions: Weight | Tensor
    """Learned positions, or the table for RoPE."""
    layers: list[Layer]
    final_norm: Norm
    head: Weight

    def forward(self, ids: Tensor, positions: Tensor, cache: PagedCache) -> Tensor:
        """The last hidden state of each token in the cache's plan."""
        ops = self.backend
        residual = ops.embed(ids, self.embedding)
        x = ops.embed(positions, self.positions) if isinstance(self.positions, Weight) else None
        for index, layer in enumerate(self.layers):
            x = self._attention(index, self._join(x, residual, layer.attention_norm), positions, cache)
            x = self._mlp(layer, self._join(x, residual, layer.mlp_norm))
        return self._join(x, residual, self.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.backend.linear(hidden, self.head)

    def _join(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return self.backend.norm(residual, norm) if x is None else self.backend.add_norm(x, residual, norm)

    def _attention(self, index: int, x: Tensor, positions: Tensor, cache: PagedCache) -> Tensor:
        ops, spec, layer = self.backend, self.spec, self.layers[index]
        heads = ops.linear(x, layer.qkv).unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        if layer.q_norm and layer.k_norm:
            q, k = ops.norm(q, layer.q_norm), ops.norm(k, layer.k_norm)
        if isinstance(self.positions, Tensor):
            ops.rope(q, positions, self.positions)
            ops.rope(k, positions, self.positions)
        x = cache.attend(index, q, k, v, spec.layers[index])
        return ops.linear(x.flatten(1), layer.attention_out)

    def _mlp(self, layer: Layer, x: Tensor) -> Tensor:
        ops = self.backend
        if self.spec.gated_mlp:
            return ops.gated_mlp(x, layer.mlp_in, layer.mlp_out, self.spec.activation)
        return ops.linear(ops.act(ops.linear(x, layer.mlp_in), self.spec.activation), layer.mlp_out)
