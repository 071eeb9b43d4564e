from typing import Literal

import pydantic
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAI
from samples import CAPITAL


class Forecast(pydantic.BaseModel):
    """Looks up the weather."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Oslo"]


@pytest.fixture(params=["chat", "responses", "anthropic"])
def model(request, smol):
    options = {"model": "smol", "api_key": "none", "temperature": 0, "max_tokens": 60, "max_retries": 0}
    if request.param == "anthropic":
        return ChatAnthropic(base_url=smol.url, **options)
    return ChatOpenAI(base_url=f"{smol.url}/v1", use_responses_api=request.param == "responses", **options)


def test_invoke_and_stream(model):
    answer = model.invoke(CAPITAL)
    assert "Paris" in answer.text and answer.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.text for chunk in model.stream(CAPITAL)) == answer.text


def test_a_tool_round_trip(model):
    question = HumanMessage("How is the weather in Paris?")
    answer = model.bind_tools([Forecast], tool_choice="Forecast").invoke([question])
    [call] = answer.tool_calls
    Forecast(**call["args"])
    after = model.bind_tools([Forecast]).invoke(
        [question, answer, ToolMessage("sunny", tool_call_id=call["id"])]
    )
    assert after.usage_metadata["input_tokens"] > answer.usage_metadata["input_tokens"]


def test_structured_output(model):
    assert isinstance(model.with_structured_output(Forecast).invoke(CAPITAL), Forecast)


def test_plain_completions(smol):
    model = OpenAI(model="smol", base_url=f"{smol.url}/v1", api_key="none", temperature=0, max_tokens=1)
    assert model.batch(["One, two, three,", "Monday, Tuesday,"]) == [" four", " Wednesday"]
