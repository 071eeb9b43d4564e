"""What a chat template knows of tools and reasoning, learnt by giving it a small chat to write out."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from octavo.text import formats
from octavo.text.formats import CallFormat
from octavo.text.tokenizer import Tokenizer
from octavo.text.tools import Tool
from octavo_protocol import OctavoError

log = logging.getLogger(__name__)

_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOL = Tool("probe_name", "probe_description", _PARAMETERS, strict=False, param="")
_FUNCTION = {"name": _TOOL.name, "arguments": {"probe_key": "probe_value"}}
_QUESTION = {"role": "user", "content": "probe_question"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probe0001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": "probe0001", "name": _TOOL.name, "content": "probe_result"}

# The first that is found in the written call wins.
_SIGNS = [
    (formats.INTERNLM2, r"<\|action_start\|>\s*<\|plugin\|>"),
    (formats.HERMES, r"<tool_call>\s*\{"),
    (formats.MISTRAL_LIST, r"\[TOOL_CALLS\]\["),
    (formats.MISTRAL_SPACED_LIST, r"\[TOOL_CALLS\] \["),
    (formats.MISTRAL_NAMED, r"\[TOOL_CALLS\]probe_name"),
    (formats.LLAMA_FUNCTION, r"<function=probe_name>\s*\{"),
    (formats.LLAMA_JSON, r'\{\s*"name":\s*"probe_name",\s*"parameters":\s*\{\s*"probe_key"'),
]


@dataclass(frozen=True)
class ChatStyle:
    calls: CallFormat
    lists_tools: bool
    """Whether the template describes the tools. If not, the system turn must."""
    writes_calls: bool
    """Whether it writes earlier calls and their results. If not, they must come as plain turns."""
    has_system: bool
    reasons: bool


def recognise(tokenizer: Tokenizer) -> ChatStyle:
    listing = _render(tokenizer, [_QUESTION], tools=[_TOOL.definition])
    exchange = _render(tokenizer, [_QUESTION, _CALL, _RESULT], tools=[_TOOL.definition])
    lists_tools = _TOOL.description in listing
    writes_calls = "probe_value" in exchange and "probe_result" in exchange
    calls = _format_in(exchange.partition("probe_question")[2] if writes_calls else listing)
    if calls is None:
        if lists_tools or writes_calls:
            log.warning(
                "The chat template's tool format is unknown; tools will be described in Hermes' format."
            )
        lists_tools = writes_calls = False
        # InternLM2's own template is silent on tools, but its vocabulary is not.
        calls = formats.INTERNLM2 if "<|action_start|>" in tokenizer.control_tokens else formats.HERMES
    system = _render(tokenizer, [{"role": "system", "content": "probe_system"}, _QUESTION])
    source = str(tokenizer.hf.chat_template)
    reasons = formats.THINK in source or formats.END_THINK in source
    return ChatStyle(calls, lists_tools, writes_calls, "probe_system" in system, reasons)


def _format_in(text: str) -> CallFormat | None:
    return next((calls for calls, sign in _SIGNS if re.search(sign, text)), None)


def _render(tokenizer: Tokenizer, messages: list[Any], **arguments: Any) -> str:
    try:
        return tokenizer.render_chat(messages, **arguments)
    except OctavoError:
        return ""
