"""A layer's attention, and how it is loaded."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo.models.groups import locate
from octavo.models.rope import Rope
from octavo.models.spec import DecoderSpec
from octavo.models.weights import Modules
from octavo_backend import Backend, Norm, PagedCache, Weight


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
            q, k = self._norms(ops, q, k, (self.q_norm, self.k_norm))
        if spec.qkv_limit:
            for part in (q, k, v):
                ops.clamp(part, spec.qkv_limit)
        options = spec.layers[self.layer].attention
        cache, layer = locate(cache, self.layer)
        if self.rope is None:
            x = cache.attend(layer, q, k, v, options)
        else:
            x = ops.rope_and_attend(cache, layer, (q, k, v), positions, self.rope, options)
        return ops.linear(x.flatten(1), self.out)

    def _norms(self, ops: Backend, q: Tensor, k: Tensor, norms: tuple[Norm, Norm]) -> tuple[Tensor, Tensor]:
        return _norm_heads(ops, q, norms[0]), _norm_heads(ops, k, norms[1])


def _norm_heads(ops: Backend, x: Tensor, norm: Norm) -> Tensor:
    """The norm is as wide as one head, or as all of them."""
    return ops.norm(x.view(len(x), -1, norm.weight.shape[-1]), norm).view(x.shape)


def load_attention(spec: DecoderSpec, modules: Modules, index: int, table: Tensor | None) -> Attention:
    names, hidden, rope = spec.names, spec.hidden_size, spec.layers[index].rope
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return Attention(
        spec=spec,
        layer=index,
        qkv=modules.linear(names.qkv, [queries, keys, keys], hidden, spec.qkv_bias, _qkv_order(spec, rope)),
        q_norm=_head_norm(spec, modules, names.q_norm, spec.heads, rope) if names.q_norm else None,
        k_norm=_head_norm(spec, modules, names.k_norm, spec.kv_heads, rope) if names.k_norm else None,
        rope=table,
        out=modules.linear([names.attention_out], [hidden], queries, spec.attention_out_bias),
    )


def _qkv_order(spec: DecoderSpec, rope: Rope | None) -> Tensor | None:
    """The stored rows as all queries, all keys and all values, with RoPE's pairs half a turn apart."""
    if not (spec.names.qkv_by_group or (rope and rope.interleaved)):
        return None
    rows = torch.arange((spec.heads + 2 * spec.kv_heads) * spec.head_size).view(-1, spec.head_size)
    if spec.names.qkv_by_group:
        parts = rows.unflatten(0, (spec.kv_heads, -1)).split([spec.heads // spec.kv_heads, 1, 1], 1)
        rows = torch.cat([part.flatten(0, 1) for part in parts])
    if rope:
        rows[: -spec.kv_heads] = rows[: -spec.kv_heads, rope.order(spec.head_size)]
    return rows.flatten()


def _head_norm(spec: DecoderSpec, modules: Modules, name: str, heads: int, rope: Rope | None) -> Norm:
    size = spec.head_size
    order = rope.order(size) if rope else torch.arange(size)
    if spec.qk_norm == "whole":
        order = (torch.arange(heads)[:, None] * size + order).flatten()
    if spec.qk_norm == "per_head":
        return modules.norm(name, replace(spec.norm, bias=False), heads, size, order=order)
    return modules.norm(name, spec.norm, len(order), order=order)
