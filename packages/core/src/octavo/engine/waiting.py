"""The queue of sequences without a row. Its length does not slow a step."""

import heapq

from octavo.engine.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._heap: list[Sequence] = []
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    def add(self, sequence: Sequence) -> None:
        self._members.add(sequence)
        heapq.heappush(self._heap, sequence)

    def first(self) -> Sequence | None:
        while self._heap and self._heap[0] not in self._members:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def pop(self) -> None:
        if self.first():
            self._members.remove(heapq.heappop(self._heap))

    def discard(self, sequence: Sequence) -> None:
        """If it comes back, it may be in the heap twice, which does no harm."""
        self._members.discard(sequence)
        if len(self._heap) > 2 * len(self._members):
            self._heap = sorted(self._members)
