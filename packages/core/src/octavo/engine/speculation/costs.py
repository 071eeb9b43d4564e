"""What a draft adds to a step, in seconds, measured on the steps that the engine runs anyway."""

from collections import deque
from collections.abc import Iterable
from statistics import median, median_low

_MOST_ROUTINE_BACKLOG = 8
"""Tokens for each sequence. A proposer reads so few in its first round at no extra cost."""


class Costs:
    """Of decode steps of about one load, which is their number of tokens without drafts.

    A device's speed drifts, and any one step may be held up. So a guess's cost comes from the differences
    between neighbouring steps, and every figure is a median.
    """

    def __init__(self) -> None:
        self.step = 0.0
        """Without drafts. 0 until one has been measured."""
        self.guess = 0.0
        """For each drafted token that the model runs."""
        self.toll = 0.0
        """For having any: such a step cannot overlap its neighbours."""
        self.round = 0.0
        """The proposer's, for each token of the longest draft."""
        self._steps: deque[float] = deque(maxlen=5)
        self._changes: deque[tuple[float, int, int]] = deque(maxlen=48)  # In seconds, guesses and tolls.
        self._rounds: deque[float] = deque([0.0], maxlen=7)  # The first that is measured includes recording.
        self._readings: deque[float] = deque(maxlen=5)
        self._last = (0, 0, 0.0)

    @property
    def reading(self) -> float:
        """The proposer's, for each token of backlog. It is smaller than the model, which bounds that."""
        return min(median_low(self._readings or [self.guess / 2]), self.guess)

    def add_step(self, load: int, guesses: int, seconds: float) -> None:
        """`seconds` are without the proposer's."""
        last_load, last_guesses, last_seconds = self._last
        self._last = load, guesses, seconds
        plain = seconds - bool(guesses) * self.toll - guesses * self.guess
        self._steps.append(max(plain, seconds * load / (load + guesses + bool(guesses))))
        self.step = median(self._steps)
        if load == last_load and guesses != last_guesses:
            tolls = bool(guesses) - bool(last_guesses)
            self._changes.append((seconds - last_seconds, guesses - last_guesses, tolls))
            self._fit(load)
        elif not self._changes:
            self._fit(load)

    def add_proposal(self, sequences: int, rounds: int, backlog: int, seconds: float) -> None:
        if backlog > _MOST_ROUTINE_BACKLOG * sequences:
            self._readings.append(max(seconds - rounds * self.round, 0) / backlog)
        else:
            self._rounds.append(seconds / rounds)
            self.round = median_low(self._rounds)

    def interrupt(self) -> None:
        """The next step is no neighbour of the last."""
        self._last = (0, 0, 0.0)

    def _fit(self, load: int) -> None:
        # A guess costs no more than an average token. It starts at far less, so that some are tried.
        token = self.step / load
        slopes = [((time - tolls * self.toll) / more, abs(more)) for time, more, tolls in self._changes]
        self.guess = min(max(_weighted_median([(token / 8, 3), *slopes]), token / 100), token)
        rests = [(time - more * self.guess) * tolls for time, more, tolls in self._changes if tolls]
        self.toll = min(max(median([0, 0, 0, *rests]), 0), self.step)


def _weighted_median(pairs: Iterable[tuple[float, int]]) -> float:
    ranked = sorted(pairs, reverse=True)
    half = sum(weight for _, weight in ranked) / 2
    while half > ranked[-1][1]:
        half -= ranked.pop()[1]
    return ranked[-1][0]
