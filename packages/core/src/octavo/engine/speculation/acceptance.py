"""How likely a guess is to be right, learned from those before it."""

from bisect import bisect_right
from collections.abc import Iterator

from octavo.engine.sequence import Sequence

_GRADES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
"""Guesses are counted apart by how many tokens before them agree with their source: at least so many."""


class _Tally:
    def __init__(self, memory: int) -> None:
        """It counts about the last `memory` guesses of each grade."""
        self._kept = 1 - 1 / memory
        self._right = [0.0] * len(_GRADES)
        self._all = [0.0] * len(_GRADES)

    def add(self, grade: int, right: bool) -> None:
        self._right[grade] = self._right[grade] * self._kept + right
        self._all[grade] = self._all[grade] * self._kept + 1

    def rate(self, grade: int, prior: float) -> float:
        """The prior weighs as much as four guesses."""
        return (self._right[grade] + 4 * prior) / (self._all[grade] + 4)


class Acceptance:
    """A sequence's own record counts most. What it lacks is taken from everyone's."""

    def __init__(self) -> None:
        self._everyone = _Tally(200)
        self._by_row: dict[int, tuple[Sequence, _Tally]] = {}

    def chances(self, sequence: Sequence, evidence: int, count: int) -> Iterator[float]:
        """For each token of a draft, that it and all before it are right."""
        own, chance = self._own(sequence), 1.0
        for agreed in range(evidence, evidence + count):
            grade = _grade(agreed)
            chance *= own.rate(grade, self._everyone.rate(grade, (agreed + 2) / (agreed + 4)))
            yield chance

    def record(self, sequence: Sequence, evidence: int, drafted: int, accepted: int) -> None:
        if sequence.finished:  # Its last guess may have been cut off, and not wrong.
            return
        for tally in (self._everyone, self._own(sequence)):
            for depth in range(min(accepted + 1, drafted)):
                tally.add(_grade(evidence + depth), depth < accepted)

    def _own(self, sequence: Sequence) -> _Tally:
        if sequence.row not in self._by_row or self._by_row[sequence.row][0] is not sequence:
            self._by_row[sequence.row] = sequence, _Tally(30)
        return self._by_row[sequence.row][1]


def _grade(agreed: int) -> int:
    return bisect_right(_GRADES, agreed) - 1
