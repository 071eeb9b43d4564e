import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import saying, scripted
from serving import TINY_CONTEXT

PATH = "/v1/completions"


def texts(response):
    return [choice["text"] for choice in response["choices"]]


def pieces(chunks):
    return [choice for chunk in chunks[:-1] for choice in chunk["choices"]]


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of the whole API.
def test_sdk_completes_and_the_default_length_is_16(smol, openai_for):
    client = openai_for(smol)
    [model] = client.models.list().data
    done = client.completions.create(model=model.id, prompt="One, two, three, four,", temperature=0)
    assert done.choices[0].text.startswith(" five")
    assert (done.choices[0].finish_reason, done.usage.completion_tokens) == ("length", 16)
    assert model.implementation == "native"
    assert client.models.retrieve("smol").id == "smol"


@pytest.mark.parametrize("text", ["🦜🌍👩‍👩‍👧 é", "a\u2028b\x85c\r\n\ndata: d"])
def test_streamed_text_equals_whole_text(tiny, text):
    body = {"prompt": "Hi", "max_tokens": 100, **saying(text)}
    assert texts(tiny.post(PATH, **body)) == [text]
    assert "".join(piece["text"] for piece in pieces(tiny.stream(PATH, **body))) == text


def test_a_character_waits_for_all_of_its_bytes(tiny):
    body = {"prompt": "Hi", **scripted(tiny.post("/tokenize", prompt="a🦜é")["tokens"])}
    assert [piece["text"] for piece in pieces(tiny.stream(PATH, **body)) if piece["text"]] == ["a", "🦜", "é"]


def test_only_what_could_still_be_a_stop_string_is_held_back(tiny):
    script = scripted(tiny.post("/tokenize", prompt="aBCDefXYZq")["tokens"])
    body = {"prompt": "Hi", "stop": ["BCD!", "XYZ", *"12345"], **script}
    streamed = pieces(tiny.stream(PATH, **body))
    assert [piece["text"] for piece in streamed if piece["text"]] == ["a", "BCDe", "f"]
    assert (streamed[-1]["finish_reason"], streamed[-1]["stop_reason"]) == ("stop", "XYZ")
    assert texts(tiny.post(PATH, **body)) == ["aBCDef"]


def test_usage_comes_in_a_last_chunk_without_choices(tiny):
    body = {"prompt": ["ab", "cde"], "n": 2, "max_tokens": 5, "ignore_eos": True, "stop": None}
    *chunks, last, done = tiny.stream(PATH, **body, stream_options={"include_usage": True})
    assert (done, last["choices"]) == ("[DONE]", [])
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (5, 20)
    assert all(chunk["usage"] is None and chunk["choices"] for chunk in chunks)
    assert all("usage" not in chunk for chunk in tiny.stream(PATH, **body)[:-1])
    counted = tiny.stream(PATH, **body, stream_options={"continuous_usage_stats": True})[:-1]
    counts = [chunk["usage"]["completion_tokens"] for chunk in counted]
    assert counts == sorted(counts) and counts[-1] == 20


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_prompt_token_the_same_when_cached(smol, max_tokens):
    prompts = [list(range(1000 + max_tokens, 1070)), [504, 3575, 282]]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    first = smol.post(PATH, **body)
    assert first["usage"]["prompt_tokens"] == sum(map(len, prompts))
    for prompt, choice in zip(prompts, first["choices"], strict=True):
        scores = choice["logprobs"]
        assert {len(column) for column in scores.values()} == {len(prompt) + max_tokens}
        assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
        assert all(value <= 0 for value in scores["token_logprobs"][1:])
        assert "".join(scores["tokens"]) == choice["text"]
        assert all(map(choice["text"].startswith, scores["tokens"], scores["text_offset"]))
        if max_tokens:
            assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())
    assert smol.post(PATH, **body)["choices"] == first["choices"]


def test_streamed_echo_and_logprobs_join_to_the_whole(tiny):
    body = {
        "prompt": ["héllo", "x"],
        "n": 2,
        "echo": True,
        "logprobs": 3,
        "seed": 1,
        "return_token_ids": True,
    }
    streamed = pieces(tiny.stream(PATH, **body))
    for choice in tiny.post(PATH, **body)["choices"]:
        own = [piece for piece in streamed if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [token for piece in own for token in piece.get("token_ids", [])] == choice["token_ids"]
        assert own[0]["prompt_token_ids"] == choice["prompt_token_ids"]
        for key, column in choice["logprobs"].items():
            assert [item for piece in own[:-1] for item in piece["logprobs"][key]] == column
        assert all(len(top) >= 3 for top in choice["logprobs"]["top_logprobs"][1:])


def test_an_end_token_has_its_logprob(tiny):
    [choice] = tiny.post(PATH, prompt="Hi", logprobs=1, logit_bias={"258": 100})["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert choice["logprobs"]["tokens"] == ["<|im_end|>"]


def test_logprobs_are_taken_before_any_filter(tiny):
    body = {"prompt": "Hi", "max_tokens": 4, "logprobs": 5}
    filtered = tiny.post(PATH, **body, top_k=1, temperature=0.5)["choices"][0]["logprobs"]
    assert filtered == tiny.post(PATH, **body, temperature=0)["choices"][0]["logprobs"]
    assert all(-20 < value < -1 for top in filtered["top_logprobs"] for value in top.values())


def test_seeded_choices_differ_and_repeat(tiny):
    body = {"prompt": "Hi", "n": 3, "temperature": 1, "ignore_eos": True}
    first = texts(tiny.post(PATH, **body, seed=1))
    assert len(set(first)) == 3
    assert texts(tiny.post(PATH, **body, seed=1)) == first
    assert texts(tiny.post(PATH, **body)) != texts(tiny.post(PATH, **body))


def test_answers_are_the_same_alone_and_under_load(smol):
    def ask(seed):
        prompt = "Once upon a time" + " there was" * seed
        return smol.post(PATH, prompt=prompt, seed=seed, temperature=1, logprobs=2, max_tokens=12)["choices"]

    alone = [ask(seed) for seed in range(4)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16)))[:4] == alone


@pytest.mark.parametrize("name", ["temperature", "top_p"])
@pytest.mark.parametrize("value", [1e-4, 1e-30, 5e-324])
def test_tiny_values_are_near_greedy(smol, name, value):
    body = {"prompt": "One, two, three,", "max_tokens": 3, "logprobs": 0}
    [choice] = smol.post(PATH, **body, **{name: value})["choices"]
    assert [choice["text"]] == texts(smol.post(PATH, **body, temperature=0))
    assert all(map(math.isfinite, choice["logprobs"]["token_logprobs"]))


def test_an_answer_ends_at_the_context_limit(tiny):
    done = tiny.post(PATH, prompt=[1] * (TINY_CONTEXT - 3), max_tokens=65535, ignore_eos=True)
    assert (done["usage"]["completion_tokens"], done["choices"][0]["finish_reason"]) == (3, "length")


def test_cached_tokens_follow_salt_and_reset(tiny):
    def cached(**more):
        usage = tiny.post(PATH, prompt="cache me " * 40, max_tokens=1, **more)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 0
    assert cached() >= 256
    assert cached(cache_salt="mine") == 0
    tiny.post("/reset_prefix_cache")
    assert cached() == 0


def test_tokenizer_routes_agree_with_generation(smol):
    counted = smol.post("/tokenize", prompt="Héllo 🦜", return_token_strs=True)
    assert counted["count"] == len(counted["tokens"]) == len(counted["token_strs"])
    assert smol.post("/detokenize", tokens=counted["tokens"]) == {"prompt": "Héllo 🦜"}
    messages = [{"role": "user", "content": "Hi"}]
    chat = smol.post("/v1/chat/completions", messages=messages, max_tokens=1, return_token_ids=True)
    assert smol.post("/tokenize", messages=messages)["tokens"] == chat["prompt_token_ids"]
    info = smol.http.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|im_end|>" and "im_start" in info["chat_template"]
