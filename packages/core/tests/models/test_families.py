"""Every family against transformers, and against itself under load."""

import random

import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.config import plugins

SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
ORIGINAL = {"original_max_position_embeddings": 100, "factor": 4.0}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


CASES = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd-sizes": ("llama", {"head_dim": 10, "intermediate_size": 51, "hidden_act": "gelu"}),
    "llama-3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "llama-linear": ("llama", rope("linear", factor=2.0)),
    "mistral": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", SLIDING),
    "qwen2-yarn": ("qwen2", rope("yarn", **ORIGINAL)),
    "qwen3": ("qwen3", {"head_dim": 32, **SLIDING}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
}
PARAMS = SamplingParams(max_tokens=20, seed=1, ignore_eos=True, prompt_logprobs=0, logprobs=3)


@pytest.fixture(scope="module", params=CASES)
def checkpoint(request, make_checkpoint):
    family, changes = CASES[request.param]
    return make_checkpoint(family, **changes)


def prompt(length):
    return random.Random(length).choices(range(200), k=length)


def scores(done):
    return torch.tensor(done.prompt_logprobs[1:] + done.logprobs)


def their_scores(model, done):
    ids = torch.tensor(done.prompt_token_ids + done.token_ids)
    with torch.no_grad():
        return model(ids[None, :-1]).logits[0].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def test_the_table_covers_every_family():
    assert {family for family, _ in CASES.values()} == set(plugins.plugin_names(plugins.MODELS))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_float32_agrees_with_transformers(checkpoint, device):
    folder, model = checkpoint
    with LLM(folder, device=device, max_batch_tokens=100) as llm:
        (done,) = llm.generate([prompt(290)], PARAMS)
    assert (scores(done) - their_scores(model, done)).abs().mean() < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_as_close_to_float32_as_transformers_own(checkpoint, dtype):
    folder, model = checkpoint
    with LLM(folder, dtype=dtype) as llm:
        (done,) = llm.generate([prompt(290)], PARAMS)
    truth = their_scores(model, done)
    narrow = type(model).from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    assert (scores(done) - truth).abs().mean() <= (their_scores(narrow, done) - truth).abs().mean()


def test_exact_under_load(checkpoint):
    prompts = [prompt(length) for length in (290, 1, 17, 64, 130)]
    with LLM(checkpoint[0], dtype="bfloat16", threads=1) as llm:
        alone = [llm.generate([one], PARAMS)[0] for one in prompts]
    with LLM(checkpoint[0], dtype="bfloat16", threads=3, max_batch_tokens=23) as llm:
        for first, second in zip(alone, llm.generate(prompts, PARAMS), strict=True):
            assert (first.token_ids, first.top_logprobs) == (second.token_ids, second.top_logprobs)
            assert torch.equal(scores(first), scores(second))
