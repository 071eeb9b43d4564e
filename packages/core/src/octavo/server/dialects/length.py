"""Refuses a prompt that is far too long before it is tokenized whole, which would take seconds and gigabytes.

A prompt that is less far over the context passes, and gets its exact count from the front end.
"""

from collections.abc import Iterable, Iterator

from octavo.api.frontend import Frontend, Prompt
from octavo.server.errors import Json
from octavo.text.formats import END_THINK
from octavo_protocol import OctavoError

MOST_TOKENS_OVER = 1 << 18
_PIECE = 1 << 15


def check_prompt(frontend: Frontend, prompt: Prompt) -> None:
    if isinstance(prompt, str):
        _check_texts(frontend, [prompt], "prompt")
    elif len(prompt) > frontend.info.max_context + MOST_TOKENS_OVER:
        raise _too_long(frontend, str(len(prompt)), "prompt")


def check_chat(frontend: Frontend, messages: list[Json]) -> None:
    _check_texts(frontend, list(_contents(messages)), "messages")


def _check_texts(frontend: Frontend, texts: list[str], param: str) -> None:
    limit = frontend.info.max_context + MOST_TOKENS_OVER
    if sum(map(len, texts)) * 4 <= limit:  # A character is at most four tokens.
        return
    tokens = 0
    for text in texts:
        for start in range(0, len(text), _PIECE):
            tokens += len(frontend.tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False))
            if tokens > limit:
                raise _too_long(frontend, f"over {limit}", param)


def _contents(messages: Iterable[Json]) -> Iterator[str]:
    for message in messages:
        content = message.get("content") or ""
        for text in [content] if isinstance(content, str) else [part.get("text") for part in content]:
            if isinstance(text, str):
                # Templates drop the reasoning of earlier turns.
                yield text.rpartition(END_THINK)[2] if message["role"] == "assistant" else text


def _too_long(frontend: Frontend, count: str, param: str) -> OctavoError:
    return OctavoError.invalid(
        f"prompt has {count} tokens; the context is {frontend.info.max_context}. Shorten it.", param
    )
