"""A state's prompt so far, and what a model must do with one."""

from collections.abc import Generator, Sequence
from typing import Any, Protocol

from octavo.lang.parts import Image, Role
from octavo_protocol import SamplingParams

Message = dict[str, Any]
Prompt = str | list[Message]
"""A text, or a chat in OpenAI's form. It is never changed, so branches can share it."""


class Model(Protocol):
    def generate(self, prompt: Prompt, params: SamplingParams) -> Generator[str, None, None]:
        """Continues the text or the assistant's turn, or begins one. Closing it stops the work."""

    def score(self, prompt: Prompt, choices: Sequence[str]) -> list[list[float]]:
        """Each choice's logprobs, from the first token that any of them changes."""


def extend(prompt: Prompt, role: Role | None, part: str | Image) -> Prompt:
    """Parts of one role in a row make one message."""
    if role is None:
        assert isinstance(prompt, str) and isinstance(part, str)
        return prompt + part
    chat = [] if isinstance(prompt, str) else list(prompt)
    content = chat.pop()["content"] if chat and chat[-1]["role"] == role else ""
    if isinstance(content, str) and isinstance(part, str):
        return [*chat, {"role": role, "content": content + part}]
    parts = [_text(content)] * bool(content) if isinstance(content, str) else list(content)
    if isinstance(part, Image):
        parts.append({"type": "image_url", "image_url": {"url": part.url}})
    elif part:
        parts.append(_text((parts.pop()["text"] if parts[-1]["type"] == "text" else "") + part))
    return [*chat, {"role": role, "content": parts}]


def answered(prompt: Prompt, text: str) -> Prompt:
    return extend(prompt, None if isinstance(prompt, str) else "assistant", text)


def open_turn(chat: list[Message]) -> tuple[list[Message], bool]:
    """The messages to send, and whether the last is the assistant's, to be continued."""
    if chat and chat[-1] == {"role": "assistant", "content": ""}:
        chat = chat[:-1]
    return chat, bool(chat) and chat[-1]["role"] == "assistant"


def first_change(tokenized: Sequence[Sequence[object]]) -> int:
    """A choice may merge with the token before it. The very first token has no logprob."""
    columns = enumerate(zip(*tokenized, strict=False))
    differing = (at for at, column in columns if len(set(column)) > 1)
    return max(next(differing, min(map(len, tokenized))), 1)


def _text(text: str) -> Message:
    return {"type": "text", "text": text}
