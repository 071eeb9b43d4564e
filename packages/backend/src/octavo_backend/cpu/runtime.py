"""Runs native ops at once, or records them to be replayed in one call that does not hold the GIL."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from octavo_backend.cpu import library
from octavo_backend.cpu.memory import Scratch
from octavo_protocol import ErrorCode, OctavoError

_VIEWS = frozenset({"__getitem__", "chunk", "flatten", "narrow", "split", "unflatten", "view"})


class Runtime:
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.native = library.load(instruction_set)
        self._pool = self.native.octavo_pool_new(threads)
        if not self._pool:
            raise OctavoError(
                ErrorCode.RESOURCE_EXHAUSTED, f"cannot start {threads} threads. Lower --threads."
            )
        free_with(self, self.native.octavo_pool_free, self._pool)
        self._scratch = Scratch()
        self._recording: int | None = None

    def empty(self, *shape: int) -> Tensor:
        return self._scratch.empty(*shape)

    def launch(self, op: Callable[..., None], rows: int, *arguments: Any) -> None:
        if self._recording:
            op(self._recording, *arguments)
            return
        program = self.native.octavo_program_new(self._pool)
        try:
            op(program, *arguments)
            self.native.octavo_program_run(program, rows)
        finally:
            self.native.octavo_program_free(program)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[int], Tensor]:
        program = self._recording = self.native.octavo_program_new(self._pool)
        # The recording has buffers of its own, as later ops must not be given the same ones.
        scratch, self._scratch = self._scratch, Scratch()
        try:
            with _OnlyViews():
                result = step()
        finally:
            self._recording, self._scratch, scratch = None, scratch, self._scratch

        most = len(result)

        def replay(rows: int) -> Tensor:
            if not 0 < rows <= most:
                raise ValueError(f"{rows} rows were asked of a step captured with {most}")
            self.native.octavo_program_run(program, rows)
            return result

        # The program holds bare pointers into what these two own.
        free_with(replay, lambda *_: None, step, scratch)
        free_with(replay, self.native.octavo_program_free, program)
        return replay


def free_with(owner: object, free: Callable[..., None], *arguments: object) -> None:
    # Not at exit: a daemon thread may still be inside a kernel then.
    weakref.finalize(owner, free, *arguments).atexit = False


class _OnlyViews(TorchFunctionMode):
    """Torch's own ops would run once and be missing from every replay, so they are an error."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_view = func.__name__ in _VIEWS and (
            not isinstance(result, Tensor) or result._is_view() or result is args[0]
        )
        if func.__name__ == "__setitem__" or (isinstance(result, Tensor) and not is_view):
            raise RuntimeError(f"a captured step called torch's {func.__name__}. Use the backend's ops.")
        return result
