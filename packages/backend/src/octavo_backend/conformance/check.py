"""One line of the table: a test, its cases, and what came of them."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from octavo_backend.backend import Backend
from octavo_backend.conformance.rig import Mismatch, Rig
from octavo_protocol import ErrorCode, OctavoError

DTYPES = ("float32", "bfloat16", "float16")
TIMED_TOKENS = 16


@dataclass(frozen=True)
class Outcome:
    status: Literal["pass", "fail", "refused"]
    """A backend refuses what it cannot do with an `OctavoError` of `NOT_IMPLEMENTED`."""
    reason: str = ""
    error: Exception | None = None


@dataclass(frozen=True)
class Check:
    name: str
    test: Callable[..., None]
    """Called with a rig and one case."""
    cases: Sequence[tuple[Any, ...]] = ((),)
    optional: bool = False
    """Whether it may be refused in every dtype: few models need it."""
    workload: Callable[[Rig], Callable[[], Tensor]] | None = None
    """Prepares a step of `TIMED_TOKENS` at a small model's sizes."""

    def __str__(self) -> str:
        return self.name

    def run(self, backend: Backend, dtype: str) -> Outcome:
        outcome = Outcome("pass")
        for case in self.cases:
            try:
                with torch.no_grad():
                    self.test(Rig(backend, getattr(torch, dtype)), *case)
            except Exception as error:
                where = f"with {', '.join(map(repr, case))}: " if case else ""
                if not (isinstance(error, OctavoError) and error.code == ErrorCode.NOT_IMPLEMENTED):
                    return Outcome(
                        "fail", where + (str(error) if isinstance(error, Mismatch) else repr(error)), error
                    )
                outcome = Outcome("refused", where + error.message, error)
        return outcome

    def accepts(self, outcomes: Iterable[Outcome]) -> bool:
        statuses = {outcome.status for outcome in outcomes}
        return "fail" not in statuses and (self.optional or "pass" in statuses)

    def verify(self, backend: Backend, dtypes: Sequence[str] = DTYPES) -> None:
        """Raises an `AssertionError` unless the backend conforms."""
        outcomes = {dtype: self.run(backend, dtype) for dtype in dtypes}
        if not self.accepts(outcomes.values()):
            dtype = min(outcomes, key=lambda dtype: outcomes[dtype].status)  # "fail" comes first.
            worst = outcomes[dtype]
            raise AssertionError(f"{self.name} in {dtype}: {worst.status}, {worst.reason}") from worst.error

    def seconds(self, backend: Backend, dtype: str) -> float | None:
        """The best of a tenth of a second's tries, with the wait for the device."""
        if self.workload is None:
            return None
        step, times = self.workload(Rig(backend, getattr(torch, dtype))), [0.0]
        step()
        while len(times) < 4 or sum(times) < 0.1:
            start = time.perf_counter()
            if (result := step()).device.type != "cpu":
                result[:1, :1].cpu()
            times.append(time.perf_counter() - start)
        return min(times[1:])
