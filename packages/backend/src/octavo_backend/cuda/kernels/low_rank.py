"""Adapters' changes. A program takes one change, and those of 16 tokens that have its adapter.

`changes` has an entry for each adapter and each place among its changes: the rank (0 if there is none), the
first output and their number, and how far the down and up matrices lie from `origin`.
"""

import triton
import triton.language as tl

from octavo_kv_cache.cuda.kernels.common import begin

FIELDS = tl.constexpr(5)
_UNSPECIALIZED = ["rows", "adapters", "places", "most_rank"]


@triton.jit
def _share(slots, changes, rows, adapters, places):
    """This program's tokens, which of them it takes, its change's place and entry, and if it has work.

    Each adapter has a lane. With over 16, each token has one, and the first of an adapter works for all.
    """
    lane, place = tl.program_id(1) // places, tl.program_id(1) % places
    start = tl.program_id(0).to(tl.int64) * 16
    token, by_token = start + tl.arange(0, 16), adapters > 16
    slot = tl.where(by_token, tl.load(slots + start + lane, by_token & (start + lane < rows), -1), lane)
    mine = (tl.load(slots + token, token < rows, -1) == slot) & (slot >= 0) & (slot < adapters)
    leader = tl.min(tl.where(mine, tl.arange(0, 16), 16))
    change = changes + (tl.minimum(tl.maximum(slot, 0), adapters - 1) * places + place) * FIELDS
    return token, mine, place, change, tl.where(by_token, leader == lane, leader < 16)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def down(
    x, slots, changes, origin, middle, rows, adapters, places, most_rank, inputs, x_step,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    begin(OVERLAP)
    token, mine, place, change, works = _share(slots, changes, rows, adapters, places)
    rank = tl.load(change)
    if works & (tl.program_id(2) * 16 < rank):
        own = tl.program_id(2) * 16 + tl.arange(0, 16)[:, None]
        matrix = origin + tl.multiple_of(tl.load(change + 3), 8) + own * inputs
        total = tl.zeros([16, 16], tl.float32)
        for first in range(0, inputs, 128):
            column = first + tl.arange(0, 128)
            tile = tl.load(matrix + column[None, :], (own < rank) & (column[None, :] < inputs), 0.0)
            wanted = mine[None, :] & (column[:, None] < inputs)
            piece = tl.load(x + token[None, :] * x_step + column[:, None], wanted, 0.0)
            total = tl.dot(tile, piece.to(tile.dtype), total, input_precision="ieee")
        target = middle + (token[None, :] * places + place) * most_rank + own
        tl.store(target, total.to(middle.dtype.element_ty), mine[None, :])


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def up(
    middle, slots, changes, origin, out, rows, adapters, places, most_rank, out_step,
    WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    begin(OVERLAP)
    token, mine, place, change, works = _share(slots, changes, rows, adapters, places)
    rank, outputs = tl.load(change).to(tl.int32), tl.load(change + 2)
    if works & (tl.program_id(2) * WIDTH < outputs):
        own = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[:, None]
        matrix = origin + tl.load(change + 4) + own * rank
        starts = middle + (token[None, :] * places + place) * most_rank
        total = tl.zeros([WIDTH, 16], tl.float32)
        for first in range(0, rank, 16):
            column = first + tl.arange(0, 16)
            tile = tl.load(matrix + column[None, :], (own < outputs) & (column[None, :] < rank), 0.0)
            piece = tl.load(starts + column[:, None], mine[None, :], 0.0)
            total = tl.dot(tile, piece, total, input_precision="ieee")
        target = out + token[None, :] * out_step + tl.load(change + 1) + own
        wanted = mine[None, :] & (own < outputs)
        total += tl.load(target, wanted, 0.0).to(tl.float32)
        tl.store(target, total.to(out.dtype.element_ty), wanted)
