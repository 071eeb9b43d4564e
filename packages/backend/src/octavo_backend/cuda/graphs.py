"""Steps as CUDA graphs."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from octavo_backend.cuda import rowwise
from octavo_kv_cache.cuda.launch import only_loading

_one_at_a_time = threading.Lock()
_kept: ContextVar[list[object] | None] = ContextVar("kept", default=None)


def bucket(tokens: int, most: int) -> int:
    """Powers of two up to 32; then so close that padding costs at most a tile, or an eighth."""
    if tokens <= 32:
        return min(1 << (tokens - 1).bit_length(), most)
    spacing = 32 if tokens <= 128 else max(1 << (tokens - 1).bit_length() - 4, 64)
    return min(tokens + -tokens % spacing, most)


def keep(tensor: Tensor) -> None:
    """For what a step reads but nobody owns: the graph that is being made keeps it alive."""
    if (kept := _kept.get()) is not None:
        kept.append(tensor)


class _Recording:
    """What one recorder's graphs share. It lives as long as they do."""

    def __init__(self) -> None:
        self._shelves: dict[tuple[object, ...], Tensor] = {}
        self.rehearsal_bytes = 0

    def shelve(self, result: Tensor) -> Tensor:
        """Copies a result out of the pool. Left there, another graph could overwrite it."""
        key, shelves = (result.dtype, *result.shape[1:]), self._shelves
        if key not in shelves or len(shelves[key]) < len(result):
            shelves[key] = rowwise.padded_rows(len(result), result, result[0].numel(), result.dtype)
        return rowwise.each("copy", result, shelves[key][: len(result)].view(result.shape))


class Graphs:
    """A backend's graphs run in turn, and all share one pool for what lives only within a step."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._alive: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._recordings: weakref.WeakSet[_Recording] = weakref.WeakSet()

    @property
    def rehearsal_bytes(self) -> int:
        """The most that a rehearsal needs beside that pool. Steps that were given up no longer count."""
        return max((recording.rehearsal_bytes for recording in self._recordings), default=0)

    def recorder(self) -> Callable[[Callable[[], Tensor]], Callable[[int], Tensor]]:
        self._recordings.add(recording := _Recording())
        return lambda step: self._capture(lambda: recording.shelve(step()), recording)

    def _capture(self, step: Callable[[], Tensor], recording: _Recording) -> Callable[[int], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with _one_at_a_time, _keeping() as kept:
            recording.rehearsal_bytes = max(recording.rehearsal_bytes, self._rehearse(step))
            # torch cannot use a pool again once its last graph is gone, so a living one lends it.
            lender = next(iter(self._alive), None)
            pool = lender.pool() if lender else None
            capturing = torch.cuda.graph(
                graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"
            )
            with _no_collection(), capturing:
                result = step()
        self._alive.add(graph)
        kept.append(step)  # The graph holds bare addresses of what the step owns.

        def replay(rows: int, _owners: object = kept) -> Tensor:
            graph.replay()
            return result

        return replay

    def _rehearse(self, step: Callable[[], Tensor]) -> int:
        """Does all that a capture may not: compiles, loads, sends tables. It runs none of our kernels.

        Not on the capture's stream: cuBLAS's workspace for that must lie in the pool, as torch frees it
        when any graph ends. Returns the bytes that it needed.
        """
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # Or cached blocks would hide the need.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        with only_loading():
            step()
        return torch.cuda.max_memory_reserved() - before


@contextmanager
def _keeping() -> Iterator[list[object]]:
    kept: list[object] = []
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


@contextmanager
def _no_collection() -> Iterator[None]:
    """To destroy an old graph during a capture is an error."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
