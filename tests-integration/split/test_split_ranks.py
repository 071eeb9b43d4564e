"""A split whose two sides are divided among ranks in different ways."""

import secrets

import pytest
from fleet_tools import Process, answer_of

EXACT = {"max_tokens": 8, "temperature": 0, "logprobs": 1, "return_token_ids": True, "ignore_eos": True}


def test_two_tensor_ranks_lend_to_two_stages(serve_words, running_split):
    common = (*serve_words, "--allow-inexact-kv", "--dtype", "bfloat16", "--rank-timeout", 60)
    with (
        Process(*common, "--role", "prefill", "--tensor-parallel", 2) as prefill,
        Process(*common, "--role", "decode", "--pipeline-parallel", 2) as decode,
        Process("route", "--prefill", prefill.ready().url, "--decode", decode.ready().url) as router,
    ):
        body = EXACT | {"prompt": secrets.token_hex(200), "max_tokens": 1, "logprobs": 5}
        done = router.ready().post("/v1/completions", **body)
        assert done["usage"]["prompt_tokens_details"]["cached_tokens"] == 384
        ((*_, ours),), ((*_, alone),) = (
            answer_of(done),
            answer_of(running_split.single.post("/v1/completions", **body)),
        )
        assert ours == pytest.approx(alone, abs=0.02)
