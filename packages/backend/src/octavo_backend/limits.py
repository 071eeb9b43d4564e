"""The most that a backend's own matmul gets from its device: what a benchmark's figures are shares of."""

import time
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from octavo_backend.backend import Backend

_WIDTH = 4096
_READ_BYTES = 512 << 20  # Far more than a cache holds.
_TRIAL_SECONDS = 0.05
_TRIALS = 8


class Limits(NamedTuple):
    read_bytes_per_second: float
    flops_per_second: float


def measure_limits(backend: "Backend", dtype: torch.dtype) -> Limits:
    """One row against a large weight is bound by reading; a step's worth of rows, by arithmetic."""
    square = (torch.randn(_WIDTH, _WIDTH) / _WIDTH**0.5).to(dtype)
    copies = max(min(_READ_BYTES, backend.free_memory() // 4) // square.nbytes, 1)
    rows = backend.default_batch_tokens
    with torch.no_grad():
        return Limits(
            copies * square.nbytes / _seconds(backend, [square] * copies, 1),
            2 * rows * square.numel() / _seconds(backend, [square], rows),
        )


def _seconds(backend: "Backend", parts: list[torch.Tensor], rows: int) -> float:
    """Of one product, in the best trial."""
    weight = backend.prepare_weight(parts, None, parts[0].dtype)
    x = backend.embed(torch.arange(rows, dtype=torch.int32, device=backend.device) % _WIDTH, weight)
    replay = backend.capture(lambda: backend.linear(x, weight))

    def trial(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            result = replay(rows)
        result[0, 0].item()  # Waits for a device whose ops return before they have run.
        return (time.perf_counter() - start) / repeats

    trial(1)
    repeats = max(int(_TRIAL_SECONDS / trial(1)), 1)
    return min(trial(repeats) for _ in range(_TRIALS))
