import itertools
import json

import anthropic
import jsonschema
import pytest
from samples import CAPITAL, HI, THINKS_X_SAYS_Y, WEATHER, saying

PATH = "/v1/messages"
TOOLS = [{"name": "weather", "description": "The forecast.", "input_schema": WEATHER}]
PLAIN = {"model": "tiny", "thinking": {"type": "disabled"}}


def test_sdk_streams_and_counts(smol, anthropic_for):
    messages = anthropic_for(smol).messages
    chat = {"model": "smol", "system": "Be brief.", "messages": [{"role": "user", "content": CAPITAL}]}
    options = {**chat, "max_tokens": 40, "extra_body": {"temperature": 0}}
    events = list(messages.create(**options, stream=True))
    assert [kind for kind, _ in itertools.groupby(event.type for event in events)] == [
        *["message_start", "content_block_start", "content_block_delta", "content_block_stop"],
        *["message_delta", "message_stop"],
    ]
    whole = messages.create(**options)
    counted = messages.count_tokens(**chat).input_tokens
    assert events[0].message.usage.input_tokens == whole.usage.input_tokens == counted > 10
    with messages.stream(**options) as stream:
        assert stream.get_final_text() == whole.content[0].text
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn"


def test_stop_reasons(tiny, anthropic_for):
    create = anthropic_for(tiny).messages.create
    options = {**PLAIN, "messages": HI, "extra_body": saying("ab END cd")}
    stopped = create(**options, max_tokens=50, stop_sequences=["END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "ab ",
        "stop_sequence",
        "END",
    )
    assert create(**options, max_tokens=2).stop_reason == "max_tokens"


def test_tool_use_and_its_result(tiny, anthropic_for):
    messages = anthropic_for(tiny).messages
    options = {**PLAIN, "tools": TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    with messages.stream(**options, messages=HI, max_tokens=500, extra_body={"seed": 1}) as stream:
        streamed = stream.get_final_message()
    whole = messages.create(**options, messages=HI, max_tokens=500, extra_body={"seed": 1})
    [call] = whole.content
    assert whole.stop_reason == streamed.stop_reason == "tool_use"
    assert call.input == streamed.content[0].input
    jsonschema.validate(call.input, WEATHER)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    turns = [*HI, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    function = {"name": "weather", "arguments": json.dumps(call.input)}
    as_chat = tiny.post(
        "/tokenize",
        messages=[
            *HI,
            {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]},
            {"role": "tool", "tool_call_id": call.id, "content": "sunny"},
        ],
        tools=[
            {
                "type": "function",
                "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER},
            }
        ],
        reasoning_effort="none",
    )
    assert messages.count_tokens(**options, messages=turns).input_tokens == as_chat["count"]

    cut = messages.create(**options, messages=HI, max_tokens=52)
    assert cut.stop_reason == "max_tokens" and cut.content[0].type == "tool_use"


def test_thinking_is_a_block_of_its_own(tiny, anthropic_for):
    options = {"model": "tiny", "messages": HI, "max_tokens": 9, "extra_body": THINKS_X_SAYS_Y}
    with anthropic_for(tiny).messages.stream(**options, thinking={"type": "adaptive"}) as stream:
        thinking, text = stream.get_final_message().content
    assert (thinking.thinking, text.text) == ("X", "Y")


def test_an_output_format_is_enforced(tiny, anthropic_for):
    config = {"format": {"type": "json_schema", "schema": WEATHER}}
    message = anthropic_for(tiny).messages.create(**PLAIN, messages=HI, max_tokens=500, output_config=config)
    jsonschema.validate(json.loads(message.content[0].text), WEATHER)


def test_a_last_assistant_turn_is_continued(smol):
    turns = [
        {"role": "user", "content": "Count to ten."},
        {"role": "assistant", "content": "One, two, three,"},
    ]
    assert smol.post(PATH, messages=turns, max_tokens=1, temperature=0)["content"][0]["text"] == " four"


def test_the_billing_header_does_not_defeat_the_cache(tiny, anthropic_for):
    def usage(stamp):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"},
            {"type": "text", "text": "long rules " * 40, "cache_control": {"type": "ephemeral"}},
        ]
        create = anthropic_for(tiny).beta.messages.create  # It adds ?beta=true.
        return create(**PLAIN, system=system, messages=HI, max_tokens=1, metadata={"user_id": "u"}).usage

    first, second = usage("aaaa"), usage("bbbbbb")
    assert first.cache_read_input_tokens == 0 and second.cache_read_input_tokens >= 256
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens


def test_errors_are_in_anthropics_form(guarded, anthropic_for):
    client = anthropic_for(guarded)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.0.*'image'") as caught:
        client.messages.create(model="tiny", max_tokens=1, messages=[{"role": "user", "content": [image]}])
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(model="tiny", max_tokens=1, messages=HI)
