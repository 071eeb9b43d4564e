"""A rank's view of a checkpoint: the same names, with only its rows or columns."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from octavo.models.checkpoint import Tensors
from octavo.models.lora import Lora, misfit
from octavo.models.parallel.shard import Shard, scaled
from octavo.models.quantized.quantizer import Matrix, Quantizer
from octavo.models.spec import ExpertsSpec, LatentSpec
from octavo_backend import Quantized

M = TypeVar("M", Tensor, Matrix)


class Cut(NamedTuple):
    """Of a matrix of outputs by inputs. Where the inputs are cut, the ranks' results must be summed."""

    outputs: int
    inputs: int
    rows: Sequence[range]
    columns: range

    def of_rows(self, stored: M) -> M:
        if len(self.rows) == 1:
            return stored[self.rows[0].start : self.rows[0].stop]
        return stored[torch.cat([torch.arange(run.start, run.stop) for run in self.rows])]


def _rows(outputs: int, inputs: int, *rows: range) -> Cut:
    return Cut(outputs, inputs, rows, range(inputs))


def _columns(outputs: int, inputs: int, columns: range) -> Cut:
    return Cut(outputs, inputs, [range(outputs)], columns)


class ShardTensors:
    """The shapes that it is asked for are the part's. The checkpoint is asked for the whole's."""

    def __init__(self, tensors: Tensors, shard: Shard, quantizer: Quantizer) -> None:
        self._tensors, self._shard, self._quantizer = tensors, shard, quantizer
        self._cuts, self._renamed = plan_cuts(shard), _renamed(shard)

    def has(self, name: str) -> bool:
        return self._tensors.has(name)

    def read(self, name: str, *shape: int) -> Tensor:
        module, _, part = name.rpartition(".")
        if not (cut := self._cuts.get(name) or self._cuts.get(module)):
            return self._tensors.read(f"{self._renamed.get(module, module)}.{part}", *shape)
        whole = self._tensors.read(name, *(cut.outputs, cut.inputs)[: len(shape)])
        own = cut.of_rows(whole)
        # The sum of the ranks must have a bias once.
        return own * 0 if len(cut.columns) < cut.inputs and self._shard.place else own.clone()

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        if not (cut := self._cuts.get(module)):
            return self._tensors.matrix(module, outputs, inputs, transposed)
        whole = self._tensors.matrix(module, cut.outputs, cut.inputs, transposed)
        return self._of_columns(cut.of_rows(whole), cut.columns)

    def _of_columns(self, matrix: Matrix, columns: range) -> Matrix:
        if len(columns) == matrix.shape[1]:
            return matrix
        own = slice(columns.start, columns.stop)
        if not isinstance(matrix, Quantized) or matrix.order is not None:
            return self._quantizer.widen(matrix, "their inputs are reordered, and ranks divide them")[:, own]
        is_one_group = columns.start // matrix.group == (columns.stop - 1) // matrix.group
        group = len(columns) if is_one_group else math.gcd(matrix.group, columns.start)
        groups = torch.arange(columns.start, columns.stop, group) // matrix.group
        offsets = None if matrix.offsets is None else matrix.offsets[:, groups]
        codes = matrix.codes[:, own].contiguous()
        return replace(matrix, codes=codes, scales=matrix.scales[:, groups], offsets=offsets, group=group)


def cut_lora(lora: Lora, shard: Shard) -> Lora:
    """Without other stages' modules. A change is linear, so the sum of the ranks' parts is the whole."""
    layer, cuts, matrices = shard.whole.names.layer, plan_cuts(shard), {}
    others = tuple(f"{layer.format(at)}." for at in range(len(shard.whole.layers)) if at not in shard.layers)
    for module, (down, up) in lora.by_stored_name(layer).items():
        if cut := cuts.get(module):
            if (shape := (len(up), down.shape[1])) != cut[:2]:
                raise misfit(module, shape, cut[:2])
            down, up = down[:, cut.columns.start : cut.columns.stop], cut.of_rows(up)
        if not module.startswith(others):
            matrices[module] = down, up
    return replace(lora, matrices=matrices)


def plan_cuts(shard: Shard) -> dict[str, Cut]:
    """By module. What is not here, every rank of the stage has whole."""
    if shard.width == 1:
        return {}
    spec, names = shard.whole, shard.whole.names
    table = _columns(spec.vocab_size, spec.hidden_size, shard.columns(spec.hidden_size))
    cuts = {names.embedding: table, names.head: table}
    attention = _latent(shard, spec.latent) if spec.latent else _attention(shard)
    dense = _mlp(
        spec.hidden_size,
        names.mlp_in,
        names.mlp_out,
        spec.mlp_size,
        shard.columns(spec.mlp_size),
        spec.gated_mlp,
    )
    for index in shard.layers:
        experts = spec.layers[index].experts
        for name, cut in (attention | (_experts(shard, experts) if experts else dense)).items():
            cuts[f"{names.layer.format(index)}.{name}"] = cut
    return cuts


def _fused(names: Sequence[str], sizes: Sequence[int], inputs: int, own: Sequence[range]) -> dict[str, Cut]:
    """For a module for each size, or for one that holds them all."""
    if len(names) > 1:
        return {name: _rows(size, inputs, rows) for name, size, rows in zip(names, sizes, own, strict=True)}
    return {
        names[0]: _rows(
            sum(sizes), inputs, *(scaled(rows, 1, sum(sizes[:at])) for at, rows in enumerate(own))
        )
    }


def _attention(shard: Shard) -> dict[str, Cut]:
    spec, names, size = shard.whole, shard.whole.names, shard.whole.head_size
    counts, own = (spec.heads, spec.kv_heads, spec.kv_heads), (shard.heads, shard.kv_heads, shard.kv_heads)
    sizes = [count * size for count in counts]
    cuts = _fused(names.qkv, sizes, spec.hidden_size, [scaled(heads, size) for heads in own])
    if names.qkv_by_group:
        each, runs = spec.heads // spec.kv_heads, []
        for group in shard.kv_heads:  # Its queries that this rank has, then its key and value.
            queries = range(max(shard.heads.start, group * each), min(shard.heads.stop, (group + 1) * each))
            runs += [
                scaled(queries, size, 2 * group * size),
                scaled(range(each, each + 2), size, group * (each + 2) * size),
            ]
        cuts = {names.qkv[0]: _rows(sum(sizes), spec.hidden_size, *runs)}
    for name, count, heads in zip((names.q_norm, names.k_norm), counts, own, strict=False):
        if name and spec.qk_norm != "shared":
            is_whole = spec.qk_norm == "whole"
            cuts[name] = (
                _rows(count * size, 0, scaled(heads, size)) if is_whole else _rows(count, size, heads)
            )
    return cuts | {names.attention_out: _columns(spec.hidden_size, sizes[0], scaled(shard.heads, size))}


def _renamed(shard: Shard) -> dict[str, str]:
    """Where each head's norm is a module, the rank's first head is not the checkpoint's."""
    names = shard.whole.names
    return {
        f"{layer}.{name.format(at)}": f"{layer}.{name.format(head)}"
        for layer in map(names.layer.format, shard.layers)
        for name, heads in ((names.q_norm, shard.heads), (names.k_norm, shard.kv_heads))
        if name and "{}" in name
        for at, head in enumerate(heads)
    }


def _latent(shard: Shard, latent: LatentSpec) -> dict[str, Cut]:
    spec, heads = shard.whole, shard.heads
    query, up = latent.key_size + spec.head_size - latent.kv_rank, latent.key_size + latent.value_size
    return {
        "self_attn.q_b_proj" if latent.q_rank else "self_attn.q_proj": _rows(
            spec.heads * query, latent.q_rank or spec.hidden_size, scaled(heads, query)
        ),
        "self_attn.kv_b_proj": _rows(spec.heads * up, latent.kv_rank, scaled(heads, up)),
        "self_attn.o_proj": _columns(
            spec.hidden_size, spec.heads * latent.value_size, scaled(heads, latent.value_size)
        ),
    }


def _mlp(
    hidden: int, first: Sequence[str], second: str, size: int, own: range, gated: bool = True
) -> dict[str, Cut]:
    halves = 2 if gated else 1
    return _fused(first, [size] * halves, hidden, [own] * halves) | {second: _columns(hidden, size, own)}


def _experts(shard: Shard, experts: ExpertsSpec) -> dict[str, Cut]:
    hidden, own, (*first, second) = shard.whole.hidden_size, shard.expert_columns(experts), experts.matrices

    def under(prefix: str, size: int, columns: range) -> dict[str, Cut]:
        return {f"{prefix}.{name}": cut for name, cut in _mlp(hidden, first, second, size, columns).items()}

    cuts = under(experts.shared, experts.shared_size, shard.columns(experts.shared_size))
    if experts.stacked:
        runs = [scaled(own, 1, expert * experts.size) for expert in shard.experts(experts)]
        return cuts | dict.fromkeys(experts.matrices, _rows(experts.count * experts.size, hidden, *runs))
    for expert in shard.experts(experts):
        cuts |= under(experts.expert.format(expert), experts.size, own)
    return cuts
