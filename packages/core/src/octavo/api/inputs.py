"""Checks the inputs of an embedding model or a classifier, before the engine sees them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from octavo.api.frontend import Frontend
from octavo.engine.messages import Input
from octavo.models.pooling.recipe import Recipe
from octavo.text.inputs import InputTokenizer, Text
from octavo_protocol import OctavoError


def as_list(inputs: Any) -> list[Any]:
    """A text, or the token ids or messages of one input, becomes a list of one."""
    if isinstance(inputs, str | bytes | bytearray | Mapping) or not isinstance(inputs, Iterable):
        return [inputs]
    many = list(inputs)
    return [many] if many and isinstance(many[0], Integral | Mapping) else many


class InputReader:
    def __init__(self, frontend: Frontend, recipe: Recipe) -> None:
        self._frontend = frontend
        self._recipe = recipe
        self._context = frontend.info.max_context
        self._text: InputTokenizer | None = None
        if frontend.has_tokenizer:
            self._text = InputTokenizer(frontend.tokenizer, recipe.lower_case, self._context)

    def read(self, items: Sequence[Any], prompt: str, truncate: int | None, param: str) -> list[Input]:
        """An item is a text, a tuple of two, token ids or a conversation. The prompt goes before a text."""
        limit = self._limit(truncate)
        forms = [self._form(item, prompt, param) for item in items]
        distinct = list({text: None for texts, _ in forms for text in texts if isinstance(text, str)})
        tokens = dict(zip(distinct, self._tokenizer.encode(distinct), strict=True)) if distinct else {}
        skipped = self._tokenizer.prompt_tokens(prompt) if prompt and not self._recipe.pools_prompt else 0
        inputs = []
        for place, (given, bare) in enumerate(forms):
            texts = [tokens[text] if isinstance(text, str) else text for text in given]
            ids, types = self._fit(texts, bare, limit, truncate is not None, f"{param} {place}", param)
            if not len(ids):
                raise OctavoError.invalid(f"{param} {place} has no tokens. Send at least one.", param)
            self._check_ids(int(ids.max()), param)
            inputs.append(Input(ids, types, 0 if bare else min(skipped, len(ids) - 1)))
        return inputs

    @property
    def _tokenizer(self) -> InputTokenizer:
        if self._text is None:
            raise OctavoError.invalid("this model has no tokenizer. Send token ids instead of text.")
        return self._text

    def _limit(self, truncate: int | None) -> int:
        if truncate is None or truncate == -1:
            return self._context
        if truncate not in range(1, self._context + 1) or isinstance(truncate, float):
            raise OctavoError.invalid(
                f"truncate_prompt_tokens is {truncate!r}. It must be from 1 to {self._context}, "
                "or -1 for the whole context.",
                "truncate_prompt_tokens",
            )
        return truncate

    def _form(self, item: Any, prompt: str, param: str) -> tuple[list[str | Text], bool]:
        """The item's one or two texts, and whether they are to go without special tokens."""
        match item:
            case str():
                return [prompt + item], False
            case tuple((str(first), str(second))):
                return [prompt + first, second], False
            case [Mapping(), *_]:
                return [self._frontend.tokenizer.render_chat(item, add_generation_prompt=False)], True
        try:
            ids = None if isinstance(item, bytes | bytearray | Mapping) else list(map(operator.index, item))
        except TypeError:
            ids = None
        if ids is None:
            raise OctavoError.invalid(
                "an input is a string, a tuple of two strings, a list of token ids or a list of messages.",
                param,
            )
        for extreme in (min(ids, default=0), max(ids, default=0)):
            self._check_ids(extreme, param)
        return [Text(np.array(ids, np.int32))], True

    def _fit(self, texts: list[Text], bare: bool, limit: int, cuts: bool, name: str, param: str) -> Any:
        parts = [text.ids for text in texts]
        special = 0 if bare else self._tokenizer.special_tokens(len(parts))
        if (count := special + sum(map(len, parts))) > limit:
            if not cuts:
                over = "" if all(text.whole for text in texts) else "at least "
                raise OctavoError.invalid(
                    f"{name} has {over}{count} tokens; the model takes {limit}. "
                    "Shorten it, or set truncate_prompt_tokens to -1 to have it cut.",
                    param,
                )
            if limit <= special:
                raise OctavoError.invalid(
                    f"truncate_prompt_tokens leaves no room beside {special} special tokens. Raise it.",
                    "truncate_prompt_tokens",
                )
            parts = self._text.cut(parts, limit - special) if self._text else [parts[0][:limit]]
        return (parts[0], np.zeros_like(parts[0])) if bare else self._tokenizer.join(parts)

    def _check_ids(self, token: int, param: str) -> None:
        size = self._frontend.info.vocab_size
        if not 0 <= token < size:
            raise OctavoError.invalid(
                f"{param} has the token id {token}; the vocabulary has ids 0 to {size - 1}.", param
            )
