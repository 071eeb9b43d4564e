import json
import re
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from samples import CAPITAL, HI, THINKS_X_SAYS_Y, WEATHER, saying
from serving import CHAT_MODEL

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]
ASK = [{"role": "user", "content": CAPITAL}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    is_capital: bool


def prompt_of(server, **body):
    return server.post("/detokenize", tokens=server.post("/tokenize", **body)["tokens"])["prompt"]


def test_sdk_gets_the_same_answer_streamed_or_not(smol, openai_for):
    client = openai_for(smol)
    options = {"model": "smol", "messages": ASK, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options, max_tokens=40)
    with client.chat.completions.stream(
        **options, max_tokens=40, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
    assert streamed.choices[0].logprobs.model_dump() == whole.choices[0].logprobs.model_dump()
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens


def test_logprob_bytes_join_to_the_text(tiny):
    [choice] = tiny.post(PATH, messages=HI, logprobs=True, reasoning_effort="none", **saying("é🦜"))[
        "choices"
    ]
    data = bytes(byte for entry in choice["logprobs"]["content"][:-1] for byte in entry["bytes"])
    assert data.decode() == choice["message"]["content"] == "é🦜"


@pytest.mark.parametrize("beside", [{}, {"max_tokens": 50}, {"max_tokens": 2}])
def test_max_completion_tokens_wins(tiny, beside):
    done = tiny.post(PATH, messages=HI, max_completion_tokens=5, ignore_eos=True, **beside)
    assert (done["usage"]["completion_tokens"], done["choices"][0]["finish_reason"]) == (5, "length")


def test_a_huge_max_tokens_is_served(smol):
    assert (
        smol.post(PATH, messages=HI, max_tokens=65535, temperature=0)["choices"][0]["finish_reason"] == "stop"
    )


def test_null_content_and_text_parts_are_served_in_any_role(tiny):
    def parts(text):
        return [{"type": "text", "text": text}]

    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}}
    messages = [
        {"role": "developer", "content": parts("rules")},
        {"role": "user", "content": parts("question")},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "annotations": []},
        {"role": "tool", "tool_call_id": "c1", "content": parts("result")},
        {"role": "assistant"},
        {"role": "user", "content": "more"},
    ]
    tiny.post(PATH, messages=messages, tools=TOOLS, max_tokens=1)
    prompt = prompt_of(tiny, messages=messages, tools=TOOLS)
    assert all(word in prompt for word in ("system\nrules", "question", '{"days": 2}', "tool\nresult"))


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_required_call_is_valid_on_a_model_without_tools(smol, openai_for, choice):
    client = openai_for(smol)
    options = {"model": "smol", "tools": TOOLS, "temperature": 0, "parallel_tool_calls": False}
    [answer] = client.chat.completions.create(**options, messages=ASK, tool_choice=choice).choices
    [call] = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    after = client.chat.completions.create(**options, messages=[*ASK, answer.message, result], max_tokens=2)
    assert after.usage.completion_tokens


def test_a_streamed_call_starts_with_its_id_and_name(tiny):
    body = {
        "messages": HI,
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "seed": 1,
    }
    choices = [chunk["choices"][0] for chunk in tiny.stream(PATH, **body, reasoning_effort="none")[:-1]]
    first, *rest = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert choices[0]["delta"]["role"] == "assistant"
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "weather")
    assert first["id"] and rest and all(call.keys() == {"index", "function"} for call in rest)
    arguments = "".join(call["function"]["arguments"] for call in (first, *rest))
    jsonschema.validate(json.loads(arguments), WEATHER)
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["tool_calls"]


@pytest.mark.parametrize("max_tokens", [3, 25, 52])
def test_a_call_that_is_cut_off_ends_with_length(tiny, max_tokens):
    body = {"messages": HI, "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none"}
    [choice] = tiny.post(PATH, **body, max_tokens=max_tokens)["choices"]
    assert choice["finish_reason"] == "length" and not choice["message"]["content"]
    assert tiny.stream(PATH, **body, max_tokens=max_tokens)[-2]["choices"][0]["finish_reason"] == "length"


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_finished(tiny):
    schema = {"type": "object", "properties": {"c": {"const": "a END b"}}, "required": ["c"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    body = {"messages": HI, "tools": tools, "tool_choice": "required", "reasoning_effort": "none"}
    [choice] = tiny.post(PATH, **body, stop=["END"], max_tokens=200)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"c": "a '
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "END")


def test_sdk_parses_a_pydantic_class(smol, openai_for):
    done = openai_for(smol).chat.completions.parse(model="smol", messages=ASK, response_format=Place, seed=0)
    assert isinstance(done.choices[0].message.parsed, Place)


def test_whitespace_is_bounded_for_a_model_that_loves_it(tiny):
    bias = {str(token): 100 for token in tiny.post("/tokenize", prompt="\n \t")["tokens"]}
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    body = {"response_format": form, "logit_bias": bias, "max_tokens": 1000, "reasoning_effort": "none"}
    [choice] = tiny.post(PATH, messages=HI, **body)["choices"]
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), WEATHER)


def test_reasoning_is_sent_and_accepted_under_both_names(tiny):
    message = tiny.post(PATH, messages=HI, **THINKS_X_SAYS_Y)["choices"][0]["message"]
    assert (message["reasoning"], message["reasoning_content"], message["content"]) == ("X", "X", "Y")
    deltas = [
        chunk["choices"][0]["delta"] for chunk in tiny.stream(PATH, messages=HI, **THINKS_X_SAYS_Y)[:-1]
    ]
    assert deltas[1:] == [{"reasoning": "X", "reasoning_content": "X"}, {"content": "Y"}, {}]
    for name in ("reasoning", "reasoning_content"):
        turn = {"role": "assistant", "content": "Y", name: "X"}
        assert "<think>X</think>Y" in prompt_of(tiny, messages=[*HI, turn, *HI])


def test_the_template_gets_its_arguments(tiny):
    for option in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert prompt_of(tiny, messages=HI, **option).endswith("<think></think>")
    begun = [*HI, {"role": "assistant", "content": "Well,"}]
    assert prompt_of(tiny, messages=begun, continue_final_message=True).endswith("Well,")


def test_sdk_raises_its_own_errors(tiny, openai_for):
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'") as caught:
        openai_for(tiny).chat.completions.create(model="other", messages=HI)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    assert caught.value.request_id


def test_the_manuals_example(smol, capsys):
    manual = (Path(__file__).parents[2] / "docs/server.md").read_text()
    code = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(code.replace("http://127.0.0.1:8000", smol.url).replace(f'"{CHAT_MODEL}"', '"smol"'), {})
    assert len(capsys.readouterr().out.split()) >= 3
