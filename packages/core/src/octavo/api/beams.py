"""Beam search, a token a round. The beams find the blocks that they have in common in the prefix cache."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from octavo.api.completion import Completion
from octavo.api.frontend import Frontend, Prompt
from octavo.text.detokenizer import Detokenizer
from octavo_protocol import OctavoError, Request, SamplingParams

MAX_WIDTH = 64
MAX_LENGTH_PENALTY = 10


@dataclass(frozen=True, kw_only=True)
class Beam:
    """Its ids and logprob include the token that stopped it; its text does not."""

    text: str
    token_ids: list[int]
    logprob: float
    score: float
    """The logprob, over the number of tokens to the power of `length_penalty`."""
    finish_reason: Literal["stop", "length"]


_Path = tuple[float, list[int]]
"""A logprob, and the tokens that it is of."""


class BeamSearch:
    """Chooses and stops as transformers does with `early_stopping=False`."""

    def __init__(
        self,
        frontend: Frontend,
        prompt: Prompt,
        width: int,
        max_tokens: int,
        length_penalty: float,
        **fields: Any,
    ) -> None:
        _check(type(width) is int and 1 <= width <= MAX_WIDTH, "beam_width", f"from 1 to {MAX_WIDTH}")
        _check(type(max_tokens) is int and max_tokens >= 1, "max_tokens", "at least 1")
        most = MAX_LENGTH_PENALTY
        _check(-most <= length_penalty <= most, "length_penalty", f"from -{most} to {most}")
        self._frontend = frontend
        self._fields = fields
        self._width = width
        self._length_penalty = length_penalty
        self._prompt = list(frontend.request(prompt, **fields).prompt_token_ids)
        self._max_tokens = min(max_tokens, frontend.info.max_context - len(self._prompt))
        # Enough that one beam alone could fill the next round, even if all the end tokens are among its best.
        self._params = SamplingParams(max_tokens=1, temperature=0, logprobs=width + len(frontend.eos_tokens))
        self._open: list[_Path] = [(0.0, [])]
        self._ended: list[_Path] = []

    def requests(self) -> list[Request]:
        """Of the next round. None, once the search is over."""
        ask = self._frontend.request
        return [ask(self._prompt + tokens, self._params, **self._fields) for _, tokens in self._open]

    def advance(self, answers: list[Completion]) -> None:
        longer = [
            (logprob + added, [*tokens, token])
            for (logprob, tokens), answer in zip(self._open, answers, strict=True)
            for top in answer.top_logprobs or ()
            for token, added in top.items()
            if math.isfinite(added)
        ]
        longer.sort(key=lambda path: -path[0])
        self._open = [path for path in longer if not self._has_ended(path)][: self._width]
        self._ended += filter(self._has_ended, longer[: self._width])
        self._ended = sorted(self._ended, key=self._score, reverse=True)[: self._width]
        is_full = len(self._ended) == self._width
        if is_full and self._open and self._score(self._open[0]) <= self._score(self._ended[-1]):
            self._open = []

    def best(self) -> list[Beam]:
        return [self._beam(path) for path in self._ended]

    def _has_ended(self, path: _Path) -> bool:
        return len(path[1]) >= self._max_tokens or path[1][-1] in self._frontend.eos_tokens

    def _score(self, path: _Path) -> float:
        return path[0] / math.pow(len(path[1]), self._length_penalty)

    def _beam(self, path: _Path) -> Beam:
        (logprob, tokens), frontend = path, self._frontend
        detokenizer = Detokenizer(frontend.tokenizer if frontend.has_tokenizer else None, self._params, ())
        for token in tokens:
            detokenizer.push(token, token in frontend.eos_tokens)
        return Beam(
            text=detokenizer.take(True)[0],
            token_ids=tokens,
            logprob=logprob,
            score=self._score(path),
            finish_reason="stop" if tokens[-1] in frontend.eos_tokens else "length",
        )


def _check(is_valid: bool, name: str, allowed: str) -> None:
    if not is_valid:
        raise OctavoError.invalid(f"{name} must be {allowed}.", name)
