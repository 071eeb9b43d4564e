"""Chat messages as clients send them, turned into what templates expect."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.text.grammar import check_depth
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
    # Templates ask whether a key is there, so a null or an empty list of calls must not be.
    normal = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise OctavoError.invalid(f"{where}.tool_calls must be a list.", where)
        normal["tool_calls"] = [_call(call, f"{where}.tool_calls.{n}") for n, call in enumerate(calls)]
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        normal["reasoning"] = normal["reasoning_content"] = _text_of(reasoning, f"{where}.reasoning")
    return normal | {"role": role, "content": _text_of(content, f"{where}.content")}


def _call(call: Any, where: str) -> dict[str, Any]:
    """Clients send the arguments as JSON text; templates expect their value."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise OctavoError.invalid(f"{where} needs a function with a name.", where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Text that is not JSON stays as it is: the model may have written it, and the chat must go on.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    check_depth(arguments, where)
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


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
