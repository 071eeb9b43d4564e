"""Sends prompts on a schedule, and sums up how long they took."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Json = dict[str, Any]

REPORT_VERSION = 1


class Ask(NamedTuple):
    prompt: str | list[int]
    output_tokens: int


@dataclass
class Timing:
    """Of one request, in seconds of `time.perf_counter`."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    """Of the pieces of its answer."""
    ended: float = 0.0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    chunks_as_tokens: bool = False
    error: str | None = None

    @property
    def ttft_ms(self) -> float:
        return 1000 * (self.arrivals[0] - self.sent)

    @property
    def tpot_ms(self) -> float | None:
        if self.output_tokens < 2:
            return None
        return 1000 * (self.arrivals[-1] - self.arrivals[0]) / (self.output_tokens - 1)

    @property
    def tbt_ms(self) -> list[float]:
        return [1000 * (later - earlier) for earlier, later in itertools.pairwise(self.arrivals)]


Send = Callable[[Ask], Awaitable[Timing]]


async def at_concurrency(send: Send, asks: Sequence[Ask], users: int) -> list[Timing]:
    """Each user sends again as soon as an answer ends."""
    timings: list[Timing] = []
    waiting = iter(asks)

    async def user() -> None:
        for ask in waiting:
            timings.append(await send(ask))

    await asyncio.gather(*(user() for _ in range(min(users, len(asks)))))
    return timings


async def at_rate(send: Send, asks: Sequence[Ask], rate: float, rng: random.Random) -> list[Timing]:
    """A Poisson process, which does not wait for answers."""
    sending = []
    due = time.perf_counter()
    for ask in asks:
        await asyncio.sleep(due - time.perf_counter())
        sending.append(asyncio.ensure_future(send(ask)))
        due += rng.expovariate(rate)  # From the last due time, so that lateness does not add up.
    return await asyncio.gather(*sending)


def spread(values: Sequence[float]) -> Json | None:
    if not values:
        return None
    percentiles = zip(("p50", "p90", "p99"), np.percentile(values, [50, 90, 99]).tolist(), strict=True)
    return {"mean": float(np.mean(values)), **dict(percentiles)}


def duration(timings: Sequence[Timing]) -> float:
    return max(timing.ended for timing in timings) - min(timing.sent for timing in timings)


def summarize(
    timings: Sequence[Timing], max_ttft_ms: float | None = None, max_tpot_ms: float | None = None
) -> Json:
    """Requests that failed count in the duration and in `errors` alone."""
    served = [timing for timing in timings if not timing.error]
    seconds = duration(timings)
    in_time = [
        timing
        for timing in served
        if (max_ttft_ms is None or timing.ttft_ms <= max_ttft_ms)
        and (max_tpot_ms is None or (timing.tpot_ms or 0) <= max_tpot_ms)
    ]
    output_tokens = sum(timing.output_tokens for timing in served)
    return {
        "requests": len(timings),
        "errors": len(timings) - len(served),
        "first_error": next((timing.error for timing in timings if timing.error), None),
        "seconds": seconds,
        "prompt_tokens": _total([timing.prompt_tokens for timing in served]),
        "cached_tokens": _total([timing.cached_tokens for timing in served]),
        "output_tokens": output_tokens,
        "chunks_as_tokens": any(timing.chunks_as_tokens for timing in served),
        "throughput_rps": len(served) / seconds,
        "throughput_tps": output_tokens / seconds,
        "goodput_rps": None if max_ttft_ms is None and max_tpot_ms is None else len(in_time) / seconds,
        "ttft_ms": spread([timing.ttft_ms for timing in served]),
        "tbt_ms": spread([gap for timing in served for gap in timing.tbt_ms]),
        "tpot_ms": spread([tpot for timing in served if (tpot := timing.tpot_ms) is not None]),
        "latency_ms": spread([1000 * (timing.ended - timing.sent) for timing in served]),
    }


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
