"""Adapters' changes. A program takes one change, and those of 16 tokens that have its adapter.

An entry of `changes` is its slot, its place among that adapter's changes, its rank, its first output and
their number, and how far its down and up matrices lie from `origin`.
"""

import triton
import triton.language as tl

from octavo_kv_cache.cuda.kernels.common import begin

FIELDS = tl.constexpr(7)


@triton.jit(do_not_specialize=["rows", "places", "most_rank"])
def down(x, slots, changes, origin, middle, rows, places, most_rank, inputs, x_step, OVERLAP: tl.constexpr):
    begin(OVERLAP)
    change = changes + tl.program_id(1) * FIELDS
    token = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    mine = tl.load(slots + token, token < rows, -1) == tl.load(change)
    rank = tl.load(change + 2)
    if (tl.max(mine.to(tl.int32)) > 0) & (tl.program_id(2) * 16 < rank):
        own = tl.program_id(2) * 16 + tl.arange(0, 16)[:, None]
        matrix = origin + tl.multiple_of(tl.load(change + 5), 8) + own * inputs
        total = tl.zeros([16, 16], tl.float32)
        for first in range(0, inputs, 128):
            column = first + tl.arange(0, 128)
            tile = tl.load(matrix + column[None, :], (own < rank) & (column[None, :] < inputs), 0.0)
            wanted = mine[None, :] & (column[:, None] < inputs)
            piece = tl.load(x + token[None, :] * x_step + column[:, None], wanted, 0.0)
            total = tl.dot(tile, piece.to(tile.dtype), total, input_precision="ieee")
        target = middle + (token[None, :] * places + tl.load(change + 1)) * most_rank + own
        tl.store(target, total.to(middle.dtype.element_ty), mine[None, :])


@triton.jit(do_not_specialize=["rows", "places", "most_rank"])
def up(
    middle, slots, changes, origin, out, rows, places, most_rank, out_step,
    WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    begin(OVERLAP)
    change = changes + tl.program_id(1) * FIELDS
    token = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    mine = tl.load(slots + token, token < rows, -1) == tl.load(change)
    rank, outputs = tl.load(change + 2).to(tl.int32), tl.load(change + 4)
    if (tl.max(mine.to(tl.int32)) > 0) & (tl.program_id(2) * WIDTH < outputs):
        own = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[:, None]
        matrix = origin + tl.load(change + 6) + own * rank
        starts = middle + (token[None, :] * places + tl.load(change + 1)) * most_rank
        total = tl.zeros([WIDTH, 16], tl.float32)
        for first in range(0, rank, 16):
            column = first + tl.arange(0, 16)
            tile = tl.load(matrix + column[None, :], (own < outputs) & (column[None, :] < rank), 0.0)
            piece = tl.load(starts + column[:, None], mine[None, :], 0.0)
            total = tl.dot(tile, piece, total, input_precision="ieee")
        target = out + token[None, :] * out_step + tl.load(change + 3) + own
        wanted = mine[None, :] & (own < outputs)
        total += tl.load(target, wanted, 0.0).to(tl.float32)
        tl.store(target, total.to(out.dtype.element_ty), wanted)
