"""How long each draft is: as long as gives the step the most tokens a second, which may be not at all."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from octavo.engine.runner import Runner
from octavo.engine.sequence import Sequence
from octavo.engine.speculation.acceptance import Acceptance
from octavo.engine.speculation.costs import Costs
from octavo.engine.speculation.proposer import Outlook, Proposer
from octavo.engine.speculation.verify import Draft

_LOOKING_SHARE = 0.02
"""Of the time, the most that goes on plans that come to nothing."""
_TRYING_SHARE = 0.005
"""And on guesses that seem not to pay, which is how a wrong estimate is found out."""
_MOST_ALLOWANCE = 2.0
_LEAST_HORIZON = 128
"""An answer is expected to go on for so many tokens, or for as many as it has had."""


class _Guess(NamedTuple):
    chance: float
    depth: int
    sequence: Sequence


class Pacer:
    """For each step: any calls of `plan`, perhaps `propose`, then `step_ended`."""

    def __init__(self, proposer: Proposer, clock: Callable[[], float] = time.perf_counter) -> None:
        self.proposer = proposer
        self._clock = clock
        self._acceptance = Acceptance()
        self._costs: defaultdict[int, Costs] = defaultdict(Costs)
        self._outlooks: dict[Sequence, Outlook] = {}
        self._last_end = self._resting_until = clock()
        self._last_load = 0
        self._proposing = 0.0  # Seconds, in this step.
        self._allowance = self._trial = 0.0  # Seconds for trials, and what the last plan would take of them.

    def plan(self, sequences: Iterable[Sequence], load: int, room: int) -> Mapping[Sequence, int]:
        """Lengths of up to `room` in all, for a step that has `load` tokens without them."""
        began, costs = self._clock(), self._costs[load.bit_length()]
        if began < self._resting_until or not costs.step:
            return {}
        self._outlooks = {sequence: self.proposer.outlook(sequence) for sequence in sequences}
        guesses, doubtful = self._guesses(costs, load)
        count = self._best_count(guesses[:room], costs, load)
        chosen, self._trial = guesses[:count], 0
        if count < room and (rest := guesses[count : count + 1] or doubtful):
            trial = self._added_seconds(rest[0], max((guess.depth for guess in chosen), default=0), costs)
            trial += self._reading_seconds(rest[0], costs)
            if trial <= self._allowance:
                chosen, self._trial = [*chosen, rest[0]], trial
        if not chosen:
            self._resting_until = began + (self._clock() - began) / _LOOKING_SHARE
        return Counter(guess.sequence for guess in chosen)

    def propose(self, lengths: Mapping[Sequence, int], load: int, runner: Runner) -> list[list[int]]:
        began = self._clock()
        drafts = self.proposer.propose(lengths, runner)
        self._proposing = self._clock() - began
        self._allowance -= self._trial
        backlog = sum(self._outlooks[sequence].backlog for sequence in lengths)
        costs = self._costs[load.bit_length()]
        costs.add_proposal(len(lengths), max(lengths.values()), backlog, self._proposing)
        return drafts

    def step_ended(self, load: int, drafts: Iterable[Draft] = ()) -> None:
        """A `load` of 0 is a step with prompts in it, whose time says nothing."""
        now, guesses = self._clock(), 0
        for draft in drafts:
            evidence = self._outlooks[draft.sequence].evidence
            self._acceptance.record(draft.sequence, evidence, len(draft.tokens), draft.accepted)
            guesses += len(draft.tokens)
        if load:
            costs = self._costs[load.bit_length()]
            if load != self._last_load:
                costs.interrupt()
            costs.add_step(load, guesses, now - self._last_end - self._proposing)
            self._allowance = min(self._allowance + costs.step * _TRYING_SHARE, _MOST_ALLOWANCE)
        self._last_end, self._last_load, self._proposing = now, load, 0

    def _guesses(self, costs: Costs, load: int) -> tuple[list[_Guess], list[_Guess]]:
        """Likeliest first. Apart from them, the first guess of each sequence whose backlog is too dear."""
        token = costs.step / load
        guesses, doubtful = [], []
        for sequence, outlook in self._outlooks.items():
            longest = min(outlook.longest, sequence.last_needed - sequence.computed)
            own, gain = [], 0.0
            for depth, chance in enumerate(self._acceptance.chances(sequence, outlook.evidence, longest), 1):
                own.append(_Guess(chance, depth, sequence))
                if chance * token < costs.guess:
                    break
                gain += chance * token - costs.guess
            if own and outlook.backlog and gain < self._reading_share(own[0], costs):
                doubtful.append(own[0])
            else:
                guesses += own
        return sorted(guesses, key=lambda guess: (-guess.chance, guess.depth)), doubtful

    def _best_count(self, guesses: list[_Guess], costs: Costs, load: int) -> int:
        tokens, seconds, rounds = float(load), costs.step, 0
        best, best_speed = 0, tokens / seconds
        for count, guess in enumerate(guesses, 1):
            tokens += guess.chance
            seconds += self._added_seconds(guess, rounds, costs) + self._reading_share(guess, costs)
            rounds = max(rounds, guess.depth)
            if tokens / seconds > best_speed:
                best, best_speed = count, tokens / seconds
        return best

    @staticmethod
    def _added_seconds(guess: _Guess, rounds: int, costs: Costs) -> float:
        return costs.guess + (guess.depth > rounds) * costs.round + (not rounds) * costs.toll

    def _reading_seconds(self, guess: _Guess, costs: Costs) -> float:
        backlog = self._outlooks[guess.sequence].backlog
        return backlog * costs.reading if backlog and guess.depth == 1 else 0

    def _reading_share(self, guess: _Guess, costs: Costs) -> float:
        """A backlog is read once, and serves all the steps that the answer still has."""
        if not (seconds := self._reading_seconds(guess, costs)):
            return 0
        sequence = guess.sequence
        expected = max(sequence.length - sequence.prompt_length, _LEAST_HORIZON)
        return seconds * (1 + guess.chance) / min(expected, sequence.last_needed - sequence.computed + 1)
