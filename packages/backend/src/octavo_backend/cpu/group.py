"""Sums over ranks inside a captured step: natively on one host, and else between pieces of the replay."""

import contextlib
import mmap
from collections.abc import Callable

import numpy as np
from torch import Tensor

from octavo_backend.cpu.library import Exchange, view
from octavo_backend.cpu.runtime import Runtime
from octavo_backend.group import Group, Meeting
from octavo_backend.shared import SharedMemory, attach

_SLOT_BYTES = 1 << 30  # Only what a step touches is taken.


class CpuGroup(Group):
    def __init__(self, meeting: Meeting, runtime: Runtime, empty: Callable[[int, int], Tensor]) -> None:
        super().__init__("gloo", meeting)
        self._runtime, self._empty = runtime, empty
        self._pages, self._exchange = _share(meeting), None
        if self._pages:
            start = np.frombuffer(self._pages, np.uint8).ctypes.data
            self._exchange = Exchange(start, _SLOT_BYTES, self.rank, self.size)

    def sum(self, x: Tensor, first: int = 0, width: int | None = None) -> Tensor:
        out = self._empty(len(x), width or x.shape[1])
        if not 0 <= first <= out.shape[1] - x.shape[1]:
            raise ValueError(f"{x.shape[1]} columns from {first} on do not fit {out.shape[1]}")
        if self._exchange and 4 * out.numel() <= _SLOT_BYTES:
            arguments = (self._exchange, view(x), first, view(out))
            self._runtime.launch(self._runtime.native.octavo_exchange_sum, len(x), *arguments)
        else:
            self._runtime.interrupt(
                len(x), lambda rows: out[:rows].copy_(Group.sum(self, x[:rows], first, width))
            )
        return out

    def abort(self) -> None:
        if self._exchange:
            self._runtime.native.octavo_exchange_abort(self._exchange)


def _share(meeting: Meeting) -> mmap.mmap | None:
    """Memory that all of the ranks have, or None for all of them."""
    store, memory = meeting.store, None
    if meeting.rank == 0:
        with contextlib.suppress(OSError):
            memory = SharedMemory((1 + 2 * meeting.size) * _SLOT_BYTES)
        store.set("memory", memory.address if memory else "")
    pages = attach(store.get("memory").decode())
    store.set(f"attached {meeting.rank}", "yes" if pages else "")
    attached = [store.get(f"attached {rank}") for rank in range(meeting.size)]
    return pages if all(attached) else None
