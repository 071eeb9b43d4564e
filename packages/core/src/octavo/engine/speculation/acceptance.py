"""How likely a guess is to be right, learned from those before it."""

import math
from bisect import bisect_right
from collections.abc import Iterator

from octavo.engine.sequence import Sequence

_GRADES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
"""Guesses are counted apart by how many tokens before them agree with their source: at least so many."""
_HOPE = 0.85
"""The chance of a guess of which nothing is known. It is high, so that what is forgotten is tried again."""


class _Tally:
    def __init__(self, guesses: int, steps: int, now: int) -> None:
        """It remembers about so many guesses of each grade, for about so many steps."""
        self._kept, self._steps, self._aged = 1 - 1 / guesses, steps, now
        self._right = [0.0] * len(_GRADES)
        self._all = [0.0] * len(_GRADES)

    def age(self, now: int) -> None:
        if now - self._aged > self._steps / 8:
            kept, self._aged = math.exp((self._aged - now) / self._steps), now
            self._right, self._all = ([count * kept for count in one] for one in (self._right, self._all))

    def add(self, grade: int, right: bool) -> None:
        self._right[grade] = self._right[grade] * self._kept + right
        self._all[grade] = self._all[grade] * self._kept + 1

    def rate(self, grade: int, prior: float, weight: int) -> float:
        return (self._right[grade] + weight * prior) / (self._all[grade] + weight)


class Acceptance:
    """A sequence's own record counts most. What it lacks is taken from everyone's."""

    def __init__(self) -> None:
        self._now = 0
        self._everyone = _Tally(200, 500, 0)
        self._by_row: dict[int, tuple[Sequence, _Tally]] = {}

    def chances(self, sequence: Sequence, evidence: int, count: int) -> Iterator[float]:
        """For each token of a draft, that it and all before it are right."""
        own, chance = self._own(sequence), 1.0
        for agreed in range(evidence, evidence + count):
            grade = _grade(agreed)
            chance *= own.rate(grade, self._everyone.rate(grade, _HOPE, 2), 6)
            yield chance

    def record(self, sequence: Sequence, evidence: int, drafted: int, accepted: int) -> None:
        if sequence.finished:  # Its last guess may have been cut off, and not wrong.
            return
        for tally in (self._everyone, self._own(sequence)):
            for depth in range(min(accepted + 1, drafted)):
                tally.add(_grade(evidence + depth), depth < accepted)

    def step_ended(self) -> None:
        self._now += 1
        self._everyone.age(self._now)

    def _own(self, sequence: Sequence) -> _Tally:
        if sequence.row not in self._by_row or self._by_row[sequence.row][0] is not sequence:
            self._by_row[sequence.row] = sequence, _Tally(40, 200, self._now)
        _, tally = self._by_row[sequence.row]
        tally.age(self._now)
        return tally


def _grade(agreed: int) -> int:
    return bisect_right(_GRADES, agreed) - 1
