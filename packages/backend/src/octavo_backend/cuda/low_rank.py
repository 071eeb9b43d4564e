"""All adapters' changes to one weight, in two launches."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo_backend.backend import LowRank
from octavo_backend.cuda import graphs, rowwise
from octavo_backend.cuda.kernels import low_rank as kernels
from octavo_kv_cache.cuda.launch import launch, parts_of

_WIDTH = 128

_tables: "weakref.WeakValueDictionary[tuple[tuple[int, ...], ...], Tensor]" = weakref.WeakValueDictionary()


def add_low_rank(x: Tensor, slots: Tensor, adapters: Sequence[Sequence[LowRank]], out: Tensor) -> None:
    changes = [(slot, *placed) for slot, own in enumerate(adapters) for placed in enumerate(own)]
    if not changes:
        return
    origin, places = changes[0][2].down.data, max(map(len, adapters))
    entries: list[tuple[int, ...]] = [(0,) * kernels.FIELDS.value] * (len(adapters) * places)
    for slot, place, change in changes:
        down, up = change.down, change.up
        fits = (down.inputs, down.outputs) == (x.shape[1], up.inputs) and change.first >= 0
        if not (fits and change.first + up.outputs <= out.shape[1]):
            raise ValueError(f"a change does not fit tensors of {x.shape[1]} and {out.shape[1]}")
        if not down.data.dtype == up.data.dtype == origin.dtype:
            raise ValueError("the adapters of one weight must have one dtype")
        distances = [(weight.data.data_ptr() - origin.data_ptr()) // origin.itemsize for weight in (down, up)]
        entries[slot * places + place] = (down.outputs, change.first, up.outputs, *distances)
    # Made by a capture's rehearsal and found again by the capture itself, which cannot send anything.
    if (table := _tables.get(key := tuple(entries))) is None:
        table = _tables[key] = torch.tensor(entries, dtype=torch.int64, device=x.device)
    graphs.keep(table)

    row_tiles, shares = parts_of(len(x), 16), min(len(adapters), 16) * places
    rank_tiles = parts_of(max(change.down.outputs for *_, change in changes), 16)
    middle = origin.new_empty(len(x), places, 16 * rank_tiles)
    sizes = (len(x), len(adapters), places, 16 * rank_tiles)
    launch(
        kernels.down, (row_tiles, shares, rank_tiles), x, slots, table, origin, middle, *sizes,
        x.shape[1], rowwise.steps(x)[0], warps=2, stages=4,
    )  # fmt: skip
    widest = max(change.up.outputs for *_, change in changes)
    launch(
        kernels.up, (row_tiles, shares, parts_of(widest, _WIDTH)),
        middle, slots, table, origin, out, *sizes, rowwise.steps(out)[0], WIDTH=_WIDTH,
    )  # fmt: skip
