"""Tokens and logprobs are a function of the request alone, bit for bit."""

import random

import pytest
from exactness import bits

from octavo import LLM, SamplingParams
from octavo_backend.cpu import CpuBackend, library

rng = random.Random(0)
STEM = rng.choices(range(200), k=300)
PROMPTS = [
    STEM[: rng.choice([1, 30, 250, 300])] + rng.choices(range(200), k=rng.randrange(30)) for _ in range(17)
]
PARAMS = [
    SamplingParams(
        max_tokens=50,
        ignore_eos=True,
        seed=seed,
        n=rng.choice([1, 1, 3]),
        temperature=rng.choice([0, 0.7, 1]),
        top_p=rng.choice([1, 0.9]),
        repetition_penalty=rng.choice([1, 1.2]),
        frequency_penalty=rng.choice([0, 0.4]),
        logprobs=rng.choice([None, 2]),
        prompt_logprobs=rng.choice([None, None, 1]),
    )
    for seed in range(17)
]


@pytest.fixture(
    scope="module",
    params=[(isa, "bfloat16") for isa in library.usable_instruction_sets()]
    + [("", "float32"), ("", "float16")],
    ids="-".join,
)
def case(request, tiny_llama):
    """A way to start the model, and each request's answer when it runs alone on an empty cache."""
    instruction_set, dtype = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(library.VARIABLE, instruction_set)
        with LLM(tiny_llama, dtype=dtype, threads=1, max_running=1, max_batch_tokens=400) as llm:
            alone = [
                bits(llm.generate([prompt], params, cache_salt=str(params.seed))[0])
                for prompt, params in zip(PROMPTS, PARAMS, strict=True)
            ]
        yield lambda **settings: LLM(tiny_llama, dtype=dtype, **settings), alone


@pytest.mark.parametrize(("threads", "chunk"), [(2, 256), (1, 13), (5, 64)])
def test_among_16_others_and_then_from_the_cache(case, threads, chunk):
    start, alone = case
    with start(threads=threads, max_batch_tokens=chunk) as llm:
        assert [bits(done) for done in llm.generate(PROMPTS, PARAMS)] == alone
        again = llm.generate(PROMPTS, PARAMS)
    assert [bits(done) for done in again] == alone
    assert max(done.metrics.cached_tokens for done in again) >= 288


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_after_preemption(case, steps_in_flight, monkeypatch):
    start, alone = case
    monkeypatch.setattr(CpuBackend, "steps_in_flight", steps_in_flight)
    with start() as llm:
        block_bytes = llm._frontend.info.kv_layout.block_bytes
    with start(kv_cache_size=30 * block_bytes) as llm:
        assert [bits(done) for done in llm.generate(PROMPTS, PARAMS)] == alone
        assert llm._frontend.stats.preemptions > 0
