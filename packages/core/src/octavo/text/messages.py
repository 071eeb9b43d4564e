"""Chat messages as clients send them, turned into what templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from octavo_protocol import ErrorCode, OctavoError


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(messages, str | Mapping) or not messages:
        raise OctavoError.invalid("messages must be a list of at least one message.", "messages")
    return [_normalize(message, f"messages.{index}") for index, message in enumerate(messages)]


def _normalize(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise OctavoError.invalid(f"{where} needs a role, such as 'user'.", where)
    role = "system" if message["role"] == "developer" else message["role"]
    content = message.get("content")
    if content is None and role != "assistant":
        raise OctavoError.invalid(f"{where} needs content.", where)
    return {**message, "role": role, "content": _text_of(content, f"{where}.content")}


def _text_of(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        raise OctavoError.invalid(f"{where} must be a string or a list of parts.", where)
    for part in content:
        if part.get("type") != "text":
            raise OctavoError(
                ErrorCode.NOT_IMPLEMENTED,
                f"{where} has a part of type {part.get('type')!r}; this model takes only text.",
                where,
            )
        if not isinstance(part.get("text"), str):
            raise OctavoError.invalid(f"{where} has a text part without text.", where)
    return "\n".join(part["text"] for part in content)
