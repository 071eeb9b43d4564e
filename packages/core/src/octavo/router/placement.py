"""Which worker gets a request: one that has seen its prefix, unless that one is much busier."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from pydantic import BaseModel

from octavo_kv_cache import BlockHash, extend_hashes, root_hash

if TYPE_CHECKING:
    from octavo.router.worker import Worker

MOST_REMEMBERED = 1 << 18
"""Blocks for each worker, which take some 40 MB."""
_LOAD_RATIO, _LOAD_SLACK = 1.5, 3
"""A worker keeps its prefixes' requests while its load is within this of the least."""
_WORTHWHILE = 0.25
"""A smaller share of a prompt, such as a template's opening, attracts nothing."""


class Plan(BaseModel):
    """What a worker says of a request without running it. Of a batch, the first prompt stands for all."""

    prompt: list[int]
    cache_salt: str | None
    priority: int
    can_split: bool
    stays_here: bool
    model: str | None = None
    """An adapter's name."""
    images: dict[int, bytes] = {}
    """The digest of each, by its first token."""

    def names(self, block_size: int) -> list[BlockHash]:
        names = self._names.setdefault(block_size, [])
        extend_hashes(names, root_hash(self.cache_salt, self.model), self.prompt, block_size, self.images)
        return names

    @cached_property
    def _names(self) -> dict[int, list[BlockHash]]:
        return {}


class Prefixes:
    """The blocks that a worker was sent, and probably still has. A wrong guess costs only time."""

    def __init__(self) -> None:
        self._names: OrderedDict[BlockHash, None] = OrderedDict()

    def count_leading(self, names: Sequence[BlockHash]) -> int:
        return sum(1 for _ in itertools.takewhile(self._names.__contains__, names))

    def add(self, names: Sequence[BlockHash], capacity: int) -> None:
        for name in reversed(names):
            self._names[name] = None
            self._names.move_to_end(name)
        while len(self._names) > min(capacity, MOST_REMEMBERED):
            self._names.popitem(last=False)

    def clear(self) -> None:
        self._names.clear()


def least_busy(workers: Sequence["Worker"]) -> "Worker":
    return min(workers, key=lambda worker: (worker.load, worker.last_chosen))


def place(workers: Sequence["Worker"], plan: Plan | None, policy: str) -> "Worker":
    if policy == "round-robin":
        chosen = min(workers, key=lambda worker: worker.last_chosen)
    else:
        limit = least_busy(workers).load * _LOAD_RATIO + _LOAD_SLACK
        chosen = min(
            (worker for worker in workers if worker.load <= limit),
            key=lambda worker: (-_cached_share(worker, plan), worker.load, worker.last_chosen),
        )
        if plan and chosen.state:
            chosen.prefixes.add(plan.names(chosen.state.block_size), chosen.state.blocks)
    chosen.last_chosen = time.monotonic()
    return chosen


def _cached_share(worker: "Worker", plan: Plan | None) -> float:
    if not plan or not worker.state:
        return 0
    size = worker.state.block_size
    share = worker.prefixes.count_leading(plan.names(size)) * size / len(plan.prompt)
    return share if share >= _WORTHWHILE else 0
