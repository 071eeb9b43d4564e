"""The ways in which models write tool calls. Prompts, grammars and the parser all read this one table."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

THINK, END_THINK = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"
CALL_ID = "[CALL_ID]"
MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_]+\])")
"""A word that a vocabulary may have a control token for."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are `opening`, then each as `head` NAME `middle` ARGUMENTS `tail` with a `separator` between
    them, then `closing`."""

    name: str
    opening: str
    """Wherever this stands in an answer, a call follows. If it is empty, only an answer's start counts."""
    head: str
    middle: str
    tail: str = ""
    separator: str | None = None
    """None if a turn has room for only one call."""
    closing: str = ""

    @property
    def marker(self) -> str:
        """The opening's first word. Models differ in how they space the rest."""
        return re.split(r"(?<=[>\]])", self.opening or PYTHON_TAG)[0]

    @property
    def name_in_json(self) -> bool:
        return self.head.endswith('"')

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        written = (f"{self.head}{name}{self.middle}{arguments}{self.tail}" for name, arguments in calls)
        return self.opening + (self.separator or f"\n{self.opening}").join(written) + self.closing


HERMES = CallFormat(
    name="Hermes",
    opening="<tool_call>",
    head='\n{"name": "',
    middle='", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
)
LLAMA_JSON = CallFormat(
    name="Llama 3 JSON", opening="", head='{"name": "', middle='", "parameters": ', tail="}"
)
LLAMA_FUNCTION = CallFormat(
    name="Llama 3 function", opening="<function=", head="", middle=">", tail="</function>"
)
MISTRAL_LIST = CallFormat(
    name="Mistral list",
    opening="[TOOL_CALLS][",
    head='{"name": "',
    middle='", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, opening="[TOOL_CALLS] [")
MISTRAL_NAMED = CallFormat(
    name="Mistral named", opening="[TOOL_CALLS]", head="", middle="[ARGS]", separator="[TOOL_CALLS]"
)
INTERNLM2 = CallFormat(
    name="InternLM2",
    opening="<|action_start|><|plugin|>",
    head='\n{"name": "',
    middle='", "parameters": ',
    tail="}<|action_end|>",
)
