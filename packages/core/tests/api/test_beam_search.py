"""Beam search, and the scoring of a prompt's end."""

import pytest
import torch

from octavo import LLM, AsyncLLM, OctavoError, SamplingParams

PROMPT = [(7 * n) % 200 + 3 for n in range(70)]
ENDS = list(range(2, 211, 9))  # So many that some beams end early, and some do not.


@pytest.fixture(scope="module")
def checkpoint(make_checkpoint):
    return make_checkpoint(eos_token_id=ENDS, pad_token_id=0)


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint[0], threads=1) as loaded:
        yield loaded


def test_beams_are_those_of_transformers(llm, checkpoint):
    reasons = set()
    for length, width, penalty in [(70, 4, 1.0), (5, 2, 0.0), (33, 8, 2.0), (20, 5, -0.5), (9, 3, 1.0)]:
        theirs = checkpoint[1].generate(
            torch.tensor([PROMPT[:length]]),
            num_beams=width,
            num_return_sequences=width,
            length_penalty=penalty,
            max_new_tokens=10,
            return_dict_in_generate=True,
            output_scores=True,
        )
        ours = llm.beam_search(PROMPT[:length], beam_width=width, max_tokens=10, length_penalty=penalty)
        lengths = (theirs.beam_indices >= 0).sum(1).tolist()
        expected = [
            row[length : length + n].tolist() for row, n in zip(theirs.sequences, lengths, strict=True)
        ]
        assert [beam.token_ids for beam in ours] == expected
        assert [beam.score for beam in ours] == pytest.approx(theirs.sequences_scores.tolist(), rel=1e-4)
        reasons |= {beam.finish_reason for beam in ours}
    assert reasons == {"stop", "length"}


def test_beams_share_the_prompts_blocks(llm):
    before = llm._frontend.stats.prompt_tokens_computed
    llm.beam_search((PROMPT * 5)[:320], beam_width=4, max_tokens=3, cache_salt="new")
    assert llm._frontend.stats.prompt_tokens_computed - before == 320 + 4 * 1 + 4 * 2


def test_a_search_ends_at_the_context(llm):
    assert {len(beam.token_ids) for beam in llm.beam_search((PROMPT * 6)[:399], max_tokens=9)} == {1}
    with pytest.raises(OctavoError, match="the context is 400"):
        llm.beam_search((PROMPT * 6)[:400])


@pytest.mark.parametrize("bad", [{"beam_width": 0}, {"max_tokens": 0}, {"length_penalty": float("nan")}])
def test_bad_settings_are_named(llm, bad):
    with pytest.raises(OctavoError, match=next(iter(bad))):
        llm.beam_search(PROMPT, **bad)


async def test_the_asyncio_search_is_the_same(llm, checkpoint):
    async with AsyncLLM(checkpoint[0], threads=1) as other:
        assert await other.beam_search(PROMPT) == llm.beam_search(PROMPT)


@pytest.mark.parametrize(("start", "cached"), [(1, 0), (48, 32), (49, 48), (70, 64), (99, 64)])
def test_a_prompts_end_is_scored_behind_a_cached_beginning(llm, start, cached):
    [whole] = llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=2))
    [end] = llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=2, prompt_logprobs_start=start))
    unscored = [None] * min(start, len(PROMPT))
    assert end.prompt_logprobs == unscored + whole.prompt_logprobs[start:]
    assert end.prompt_top_logprobs == unscored + whole.prompt_top_logprobs[start:]
    assert end.metrics.cached_tokens == cached
