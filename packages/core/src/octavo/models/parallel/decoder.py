"""The decoder of one rank: the usual one on its part of the weights, with sums over the ranks put in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from octavo.models.attention import Attention
from octavo.models.decoder import Decoder, Layer
from octavo.models.loader import (
    assemble_decoder,
    head_bias,
    load_layer,
    load_vocabulary,
    rope_tables,
    vocabulary_names,
)
from octavo.models.parallel.cuts import ShardTensors
from octavo.models.parallel.shard import Shard, scaled
from octavo.models.weights import Modules
from octavo_backend import Backend, Group, Norm, PagedCache, Weight


@dataclass(frozen=True, kw_only=True)
class ShardDecoder(Decoder):
    shard: Shard
    group: Group | None
    """The ranks of its stage."""
    incoming: Tensor
    """In a later stage, the earlier one's result takes the place of the embeddings."""

    def forward(self, ids: Tensor, positions: Tensor, cache: PagedCache) -> Tensor:
        state = super().forward(ids, positions, cache)
        return state if self.shard.is_last else self.finish(state)

    def _embed(self, ids: Tensor) -> Tensor:
        if self.shard.stage:
            return self.backend.concat([self.incoming[: len(ids)]])
        own, width = super()._embed(ids), self.spec.hidden_size
        return self.group.sum(own, self.shard.columns(width).start, width) if self.group else own

    def _head(self, hidden: Tensor) -> Tensor:
        if not self.group:
            return super()._head(hidden)
        own = self.shard.columns(self.spec.hidden_size)
        return self.group.sum(super()._head(hidden[:, own.start : own.stop]))


@dataclass(frozen=True)
class _Summed:
    part: Callable[..., Tensor]
    group: Group

    def __call__(self, *arguments: object) -> Tensor:
        return self.group.sum(self.part(*arguments))


@dataclass(frozen=True, kw_only=True)
class _NormedAsOne(Attention):
    """Where one norm spans all heads, the ranks first put theirs together."""

    shard: Shard
    group: Group

    def _norms(self, ops: Backend, q: Tensor, k: Tensor, norms: tuple[Norm, Norm]) -> tuple[Tensor, Tensor]:
        shard, size = self.shard, self.spec.head_size
        given = k if shard.place == shard.sharers.start else k[:, :0]
        results = []
        for x, heads, norm in zip((q, given), (shard.heads, shard.kv_heads), norms, strict=True):
            own = scaled(heads, size)
            whole = ops.norm(self.group.sum(x.flatten(1), own.start, len(norm.weight)), norm)
            results.append(whole[:, own.start : own.stop].unflatten(1, (-1, size)))
        return results[0], results[1]


def load_shard(
    config: Any,
    shard: Shard,
    group: Group | None,
    whole: Modules,
    context: int,
    most_tokens: int,
    on_layer: Callable[[], None],
) -> ShardDecoder:
    spec, backend = shard.spec, whole.backend
    model = replace(whole, tensors=ShardTensors(whole.tensors, shard, whole.quantizer))
    tables = rope_tables(config, shard.whole, context, backend)
    absent = model.prepare(torch.zeros(16, 16))
    embedding, head = _vocabulary(shard, model, absent)
    layers = []
    for at, (index, layer) in enumerate(zip(shard.layers, spec.layers, strict=True)):
        modules = replace(model, own_experts=shard.experts(layer.experts) if layer.experts else None)
        loaded = load_layer(spec, modules, at, index, tables)
        layers.append(_summed(loaded, shard, group) if group else loaded)
        on_layer()
    activations = backend.embed(torch.zeros(1, dtype=torch.int32, device=backend.device), absent)
    return ShardDecoder(
        **vars(assemble_decoder(spec, model, tables, (embedding, head), layers)),
        shard=shard,
        group=group,
        incoming=activations.new_zeros(most_tokens if shard.stage else 0, spec.hidden_size),
    )


def _vocabulary(shard: Shard, model: Modules, absent: Weight) -> tuple[Weight, Weight]:
    spec = shard.spec
    if shard.stages == 1:
        return load_vocabulary(spec, model)
    (embedding, head), shape = vocabulary_names(spec, model), (spec.vocab_size, spec.hidden_size)
    if not shard.is_last:
        return absent if shard.stage else model.prepare(model.matrix(embedding, *shape)), absent
    return absent, model.prepare(model.matrix(head, *shape), head_bias(spec, model))


def _summed(layer: Layer, shard: Shard, group: Group) -> Layer:
    attention, whole = layer.attention, shard.whole
    if (
        isinstance(attention, Attention)
        and attention.q_norm
        and attention.k_norm
        and whole.qk_norm == "whole"
    ):
        norms: dict[str, Any] = {
            "q_norm": _among_zeros(attention.q_norm, shard.heads, whole.heads),
            "k_norm": _among_zeros(attention.k_norm, shard.kv_heads, whole.kv_heads),
        }
        attention = _NormedAsOne(**vars(attention) | norms, shard=shard, group=group)
    return replace(
        layer, attention=cast("Any", _Summed(attention, group)), mlp=cast("Any", _Summed(layer.mlp, group))
    )


def _among_zeros(norm: Norm, heads: range, count: int) -> Norm:
    size = len(norm.weight) // len(heads)
    padding = (heads.start * size, (count - heads.stop) * size)
    bias = None if norm.bias is None else functional.pad(norm.bias, padding)
    return replace(norm, weight=functional.pad(norm.weight, padding), bias=bias)
