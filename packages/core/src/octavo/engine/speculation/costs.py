"""What a draft adds to a step, measured on the steps that the engine runs anyway."""

import random
from collections import deque
from statistics import median, median_low
from typing import NamedTuple

_MOST_ROUTINE_BACKLOG = 8
"""Tokens for each sequence. A proposer reads so few in its first round at no extra cost."""
_NOISE = 0.1
"""By about this share, neighbouring steps differ for no reason."""


class Prices(NamedTuple):
    """In seconds."""

    step: float
    """Without drafts."""
    toll: float
    """For having any: such a step cannot overlap its neighbours."""
    guess: float
    """For each drafted token that the model runs."""
    likely_guess: float
    """The same, as it is believed rather than drawn."""
    round: float
    """The proposer's, for each token of the longest draft."""
    reading: float
    """The proposer's, for each token of backlog."""


class _Belief:
    """A Kalman filter for two slowly changing numbers, of which only weighted sums are seen."""

    _STEPS = 10_000  # In about so many, the variances grow back to what they were at first.

    def __init__(self, means: tuple[float, float], variances: tuple[float, float]) -> None:
        self.means = means
        self._variances = self._most = variances
        self._covariance = 0.0

    def age(self) -> None:
        (va, vb), (most_a, most_b) = self._variances, self._most
        self._variances = va + (most_a - va) / self._STEPS, vb + (most_b - vb) / self._STEPS

    def see(self, a: float, b: float, total: float) -> None:
        """That a times the first and b times the second make about `total`."""
        (first, second), (va, vb), both = self.means, self._variances, self._covariance
        pull_a, pull_b = va * a + both * b, both * a + vb * b
        variance = pull_a * a + pull_b * b + _NOISE**2
        surprise = total - a * first - b * second
        variance *= max(abs(surprise) / variance**0.5, 1)  # A step that is far off may have been held up.
        self.means = first + pull_a * surprise / variance, second + pull_b * surprise / variance
        self._variances = va - pull_a**2 / variance, vb - pull_b**2 / variance
        self._covariance = both - pull_a * pull_b / variance

    def sample(self, rng: random.Random) -> tuple[float, float]:
        (first, second), (va, vb), both = self.means, self._variances, self._covariance
        off = rng.gauss(0, va**0.5)
        return first + off, rng.gauss(second + off * both / va, max(vb - both**2 / va, 0) ** 0.5)


class Costs:
    """Of decode steps of about one load, which is their number of tokens without drafts.

    A step takes `step * (1 + toll + share * guesses / load)`. A device's speed drifts, so the toll and the
    share are learned from the differences between neighbouring steps.
    """

    def __init__(self, step: float, share: float) -> None:
        """From the first such step, and a first estimate."""
        self.step = step
        self.most_guesses = 0
        """That a step has had."""
        self._belief = _Belief((0.05, share), (0.15**2, (0.02 + share / 3) ** 2))
        self._rng = random.Random(0)
        self._steps: deque[float] = deque(maxlen=5)
        self._rounds: deque[float] = deque([0.0], maxlen=7)  # The first that is measured includes recording.
        self._readings: deque[float] = deque(maxlen=5)
        self._last = (0, 0.0)

    def prices(self, load: int) -> Prices:
        """Drawn from the belief, so that drafts are tried, or left out, as often as that is in doubt."""
        toll, share = self._belief.sample(self._rng)
        guess, likely = (self.step / load * min(max(one, 0.01), 1) for one in (share, self._belief.means[1]))
        # A proposer is smaller than the model.
        reading = min(median_low(self._readings or [0]), self.step / load)
        return Prices(self.step, self.step * max(toll, 0), guess, likely, median_low(self._rounds), reading)

    def add_step(self, load: int, guesses: int, seconds: float, follows_last: bool) -> None:
        """`seconds` are without the planning and the proposer's."""
        (last_guesses, last_seconds), self._last = self._last, (guesses, seconds)
        self._belief.age()
        if follows_last and guesses != last_guesses:
            change = (seconds - last_seconds) / self.step
            self._belief.see(bool(guesses) - bool(last_guesses), (guesses - last_guesses) / load, change)
        toll, share = self._belief.means
        self._steps.append(seconds / max(1 + toll * bool(guesses) + share * guesses / load, 1))
        self.step = median(self._steps)
        self.most_guesses = max(self.most_guesses, guesses)

    def add_proposal(self, sequences: int, rounds: int, backlog: int, seconds: float) -> None:
        if backlog > _MOST_ROUTINE_BACKLOG * sequences:
            self._readings.append(max(seconds - rounds * median_low(self._rounds), 0) / backlog)
        else:
            self._rounds.append(seconds / rounds)
