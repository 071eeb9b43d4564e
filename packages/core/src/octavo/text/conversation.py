"""Tools, earlier calls and their results, put into a chat in the way that its template can write."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from octavo.text.formats import CallFormat
from octavo.text.messages import join
from octavo.text.style import ChatStyle
from octavo.text.tools import Tool

Chat = list[dict[str, Any]]


def fit_to_template(chat: Chat, tools: Sequence[Tool], style: ChatStyle) -> tuple[Chat, dict[str, Any]]:
    """Returns the chat and the arguments for its template."""
    if not style.writes_calls:
        chat = _as_plain_turns(chat, style.calls)
    elif style.calls.opening.startswith("[TOOL_CALLS]"):
        chat = [_with_short_ids(message) for message in chat]
    if not tools:
        return chat, {}
    if style.lists_tools:
        return chat, {"tools": [tool.definition for tool in tools]}
    return _with_instructions(chat, _describe(tools, style.calls), style.has_system), {}


def _describe(tools: Sequence[Tool], calls: CallFormat) -> str:
    listed = "\n".join(_dump(tool.definition["function"]) for tool in tools)
    return (
        f"You can call these tools. Each one's parameters are a JSON schema.\n{listed}\n\n"
        f"To call one, write its name and a JSON object of arguments in this form:\n"
        f"{calls.write([('NAME', 'ARGUMENTS')])}\n"
        "Its result will come in the next turn. If no tool is needed, just answer."
    )


def _with_instructions(chat: Chat, text: str, has_system: bool) -> Chat:
    first, *rest = chat
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, *chat]
    return [{**first, "content": join(f"{text}\n\n", first["content"])}, *rest]


def _as_plain_turns(chat: Chat, calls: CallFormat) -> Chat:
    plain: Chat = []
    follows_result = False
    for message in chat:
        role, content = message["role"], message["content"]
        if made := message.get("tool_calls"):
            written = calls.write((c["function"]["name"], _dump(c["function"]["arguments"])) for c in made)
            message = {"role": role, "content": f"{content}\n{written}" if content else written}
        elif role == "tool":
            message = {"role": "user", "content": join("<tool_response>\n", content, "\n</tool_response>")}
        if follows_result and message["role"] == "user":  # Many templates insist that roles alternate.
            plain[-1]["content"] = join(plain[-1]["content"], "\n", message["content"])
        else:
            plain.append(message)
        follows_result = role == "tool"
    return plain


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates take only ids of nine letters and digits."""
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": _short(call.get("id"))} for call in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short(message.get("tool_call_id"))}
    return message


def _short(call_id: object) -> str:
    text = str(call_id)
    return (
        text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
    )


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
