"""Structured outputs as grammars in llguidance's Lark syntax, and the checks that they must pass."""

import json
import re
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo_protocol import OctavoError, StructuredOutputs

MAX_SCHEMA_DEPTH = 64

# With one way to space it, JSON cannot trail off into whitespace, and the text between values is forced.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_IGNORED_RULE_OPTION = re.compile(r"(?m)^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(temperature|stop)[ \t]*=")
_SOURCE_LINE = re.compile(r"\s*(\d+ \||\^+$)")
_PARAM = "structured_outputs"


def to_lark(outputs: StructuredOutputs) -> str:
    if outputs.grammar:
        return _own_grammar(outputs.grammar)
    if outputs.regex:
        return f"start: /{regex_to_lark(_unicode(outputs.regex, _PARAM), 'dw')}/"
    if outputs.choice:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, outputs.choice))}"
    schema = {"type": "object"} if outputs.json_object else _load_schema(str(outputs.json))
    return f"start: {json_rule(schema, _PARAM)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: dict[str, Any], param: str) -> str:
    if "x-guidance" in schema:
        raise OctavoError.invalid(f"{param}: the keyword x-guidance is not supported. Remove it.", param)
    check_depth(schema, param)
    whole = {**schema, "x-guidance": _JSON_OPTIONS}
    return f"%json {json.dumps(whole, ensure_ascii=False, separators=(',', ':'))}"


def check_depth(value: object, param: str) -> None:
    level = [value]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep(param)


def check_grammar(lark: str, param: str = _PARAM) -> None:
    """Compiles it, which may take a while but lets other threads run."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(_unicode(lark, param))
    # A warning means that a part would not be enforced, unless it is on token ids: the engine checks those.
    problems = [message for message in messages if failed or not message.startswith("no tokenizer")]
    if problems:
        raise OctavoError.invalid(
            f"{param} cannot be enforced: {_reason(problems[0])}. Correct or remove that part.", param
        )


def _reason(message: str) -> str:
    """llguidance's complaint in one line, less its quote of the grammar and its advice on options."""
    text = " ".join(line.strip() for line in message.splitlines() if not _SOURCE_LINE.match(line))
    return text.rpartition("failed to compile JSON schema: ")[2].partition(". Enable '")[0][:400]


def _own_grammar(source: str) -> str:
    try:
        lark: str = any_to_lark(source)
    except Exception as error:  # Its GBNF parser raises anything, RecursionError included.
        raise OctavoError.invalid(
            f"the grammar has no Lark rule `start:`, and is not valid GBNF: {str(error)[:200]}", _PARAM
        ) from None
    if option := _IGNORED_RULE_OPTION.search(lark):
        raise OctavoError.invalid(
            f"the grammar's rule option {option[1]} is not supported. Remove it.", _PARAM
        )
    return lark


def _load_schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except RecursionError:
        raise _too_deep(_PARAM) from None
    except ValueError as error:
        raise OctavoError.invalid(f"the schema is not valid JSON: {error}.", _PARAM) from None
    if not isinstance(schema, dict):
        raise OctavoError.invalid('a schema is a JSON object, such as {"type": "string"}.', _PARAM)
    return schema


def _unicode(text: str, param: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OctavoError.invalid(
            f"{param} has half of a surrogate pair. Send valid Unicode.", param
        ) from None
    return text


def _too_deep(param: str) -> OctavoError:
    return OctavoError.invalid(
        f"{param} nests more than {MAX_SCHEMA_DEPTH} levels of JSON. Flatten it with $defs and $ref.", param
    )
