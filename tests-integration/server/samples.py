"""Inputs that several test files share."""

from serving import END_OF_TEXT, END_THINK, THINK

HI = [{"role": "user", "content": "Hi"}]
CAPITAL = "What is the capital of France?"
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Oslo"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
ENDLESS = {"max_tokens": 32000, "ignore_eos": True}

# The least that each route needs.
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HI, "max_tokens": 2},
}


def scripted(tokens):
    """Makes the tiny model draw these tokens one by one, and stop. None may repeat or be in the prompt."""
    order = [*tokens, END_OF_TEXT]
    return {
        "logit_bias": {str(token): 100 - 5 * place for place, token in enumerate(order)},
        "repetition_penalty": 1e6,
        "temperature": 0,
        "stop_token_ids": [END_OF_TEXT],
    }


THINKS_X_SAYS_Y = scripted([THINK, ord("X") - ord("!"), END_THINK, ord("Y") - ord("!")])


def endless(path):
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    return BODIES[path] | {limit: ENDLESS["max_tokens"], "ignore_eos": True}


def saying(text):
    """Makes any model answer with exactly this text."""
    return {"structured_outputs": {"choice": [text]}}
