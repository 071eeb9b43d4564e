"""Every place in a rich request is given every kind of wrong value. None may cause a server error."""

import copy

import pytest
from samples import WEATHER

WRONG = [None, True, -1, 2**70, 0.5, "", "x", [], [None], {}, {"type": []}]
TEXT = [{"type": "text", "text": "a"}]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": True}
RICH = {
    "/v1/completions": {
        "prompt": [[1, 2]],
        "max_tokens": 1,
        "echo": True,
        "logprobs": 1,
        "stop": ["a"],
        "logit_bias": {"1": 1},
        "structured_outputs": {"choice": ["a"]},
        "cache_salt": "s",
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "r"},
        ],
        "max_tokens": 1,
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"continue_final_message": False, "add_generation_prompt": True},
    },
    "/v1/responses": {
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
        ],
        "max_output_tokens": 1,
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": WEATHER["properties"]["days"]}},
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
        "max_tokens": 1,
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
    },
}


def mutations(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        # A wrong limit that is valid would only make the answer long.
        for replacement in () if str(key).startswith("max_") else (*WRONG, *mutations(value[key])):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed


@pytest.mark.parametrize("path", RICH)
def test_a_wrong_value_anywhere_is_served_or_refused(tiny, path):
    tiny.post(path, **RICH[path])
    answers = [(tiny.http.post(path, json=body).status_code, body) for body in mutations(RICH[path])]
    assert [answer for answer in answers if answer[0] not in (200, 400)] == []
    assert {status for status, _ in answers} == {200, 400}
