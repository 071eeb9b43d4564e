"""Draws against their theory, and the kernel against the reference."""

import math
import random

import numpy as np
import pytest
import torch

from octavo_backend import Readout, SamplingRule


def sample(backend, logits, rule, history=(0,), **readout):
    table = torch.tensor([[*history, 3]], dtype=torch.int32)
    sampler = backend.sampler(table)
    sampler.assign(0, rule)
    (result,) = sampler.sample(
        logits[None].clone(), [Readout(0, len(history) - 1, **{"draws": True} | readout)]
    )()
    assert table[0, -1] == max(result.token, 0)
    return result


def frequencies(backend, logits, rule, draws=20_000):
    sampler = backend.sampler(torch.zeros(1, draws + 1, dtype=torch.int32))
    sampler.assign(0, rule)
    samples = sampler.sample(
        logits.repeat(draws, 1), [Readout(0, position, True) for position in range(draws)]
    )()
    return torch.tensor([one.token for one in samples]).bincount(minlength=len(logits)) / draws


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        (SamplingRule(), [0.4, 0.3, 0.15, 0.1, 0.05]),
        (SamplingRule(temperature=0.5), [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        (SamplingRule(top_k=3), [0.4, 0.3, 0.15, 0, 0]),
        (SamplingRule(top_p=0.6), [0.4, 0.3, 0, 0, 0]),
        (SamplingRule(top_k=2, top_p=0.55), [1, 0, 0, 0, 0]),
        (SamplingRule(min_p=0.2), [0.4, 0.3, 0.15, 0.1, 0]),
        (SamplingRule(logit_bias={4: math.log(8)}, drawable=5), [0.4, 0.3, 0.15, 0.1, 0.4]),
        (SamplingRule(drawable=2), [0.4, 0.3, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(cpu, rule, weights):
    expected = torch.tensor(weights) / sum(weights)
    seen = frequencies(cpu, torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).log(), rule)
    assert ((seen - expected).abs() <= 4.5 * (expected * (1 - expected) / 20_000).sqrt()).all()


def test_the_kernel_draws_what_the_reference_draws(cpu, reference):
    rng = random.Random(0)
    for seed in range(150):
        size = rng.choice([5, 33, 1000, 5003])
        history = rng.choices(range(min(size, 20)), k=rng.randint(1, 30))
        rule = SamplingRule(
            seed=rng.choice([seed, -seed, 2**64 - 1 - seed]),
            choice=rng.randrange(3),
            temperature=rng.choice([0, 0.3, 1, 2]),
            top_k=rng.choice([0, -1, 1, 4, 50, 10**6]),
            top_p=rng.choice([1, 0.9, 0.3, 0]),
            min_p=rng.choice([0, 0.1]),
            repetition_penalty=rng.choice([1, 1.5, 0.5]),
            presence_penalty=rng.choice([0, 1, -2]),
            frequency_penalty=rng.choice([0, 0.5, -1]),
            logit_bias={rng.randrange(size): rng.uniform(-5, 5) for _ in range(3)},
            prompt_length=rng.randint(1, len(history)),
            min_length=rng.choice([0, 100]),
            stop_tokens=frozenset(rng.choices(range(size), k=2)),
            drawable=rng.choice([size, size - 1]),
        )
        mask = rng.choice([None, np.random.default_rng(seed).integers(-(2**31), 2**31, 9, np.int32)])
        logits = torch.randn(size) * 3
        ours, theirs = (sample(b, logits, rule, history, top_count=7, mask=mask) for b in (cpu, reference))
        assert ours.token == theirs.token, rule
        assert list(ours.top) == list(theirs.top)
        assert ours.top == pytest.approx(theirs.top, abs=1e-5)
        if ours.token >= 0:
            assert ours.logprob == pytest.approx(logits.log_softmax(0)[ours.token].item(), abs=1e-5)


def test_penalties_follow_their_definitions(cpu):
    logits = torch.tensor([2.0, 1.9, 1.5, -1.0])

    def winner(history, **rule):
        return sample(cpu, logits, SamplingRule(temperature=0, prompt_length=1, **rule), history).token

    assert winner([0], repetition_penalty=1.1) == 1
    assert winner([0], presence_penalty=2, frequency_penalty=2) == 0  # These do not count the prompt.
    assert winner([3, 0, 1, 1], presence_penalty=0.3) == 0
    assert winner([3, 0, 0, 1], frequency_penalty=0.3) == 1
    assert winner([3, 0, 0, 1, 1], frequency_penalty=0.3) == 2


@pytest.mark.parametrize(
    "rule", [{"temperature": 1e-4}, {"temperature": 1e-42}, {"top_p": 1e-9}, {"top_k": 1}]
)
def test_extreme_settings_are_greedy_with_the_models_own_logprob(cpu, reference, rule):
    logits = torch.randn(1000) * 5
    for backend in (cpu, reference):
        result = sample(backend, logits, SamplingRule(**rule), top_count=1)
        assert result.token == logits.argmax()
        assert result.top == {result.token: result.logprob}
        assert result.logprob == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-5)


def test_a_known_token_is_scored_and_kept(cpu):
    logits = torch.randn(9)
    result = sample(cpu, logits, SamplingRule(), draws=False)
    assert (result.token, result.logprob) == (3, pytest.approx(logits.log_softmax(0)[3].item(), abs=1e-6))


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_comes_from_broken_logits_or_an_empty_mask(cpu, reference, temperature):
    rule = SamplingRule(temperature=temperature)
    for backend in (cpu, reference):
        for bad in (math.nan, math.inf):
            assert sample(backend, torch.tensor([0, bad, 1, 2]), rule).token == -1
        assert sample(backend, torch.zeros(4), rule, mask=np.zeros(1, np.int32)).token == -1
        assert sample(backend, torch.zeros(64), rule, mask=np.zeros(0, np.int32)).token == -1
