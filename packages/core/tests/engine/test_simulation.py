"""The real scheduler, pool and loop under random arrivals, aborts and starvation, with a toy for a device.

The toy's KV for a position is a hash of all tokens up to it, and its next token a hash of the KV that it
reads through the block table. So a block that is wrongly shared, freed or copied changes an answer.
"""

import random
from collections import Counter, deque

import numpy as np
import pytest

from octavo.engine.blocks import BlockTables
from octavo.engine.engine import Engine
from octavo.engine.messages import Score, Submit
from octavo.engine.policy import FirstCome, Priority
from octavo.engine.scheduler import Scheduler
from octavo_kv_cache import BlockPool
from octavo_protocol import Request, SamplingParams

VOCABULARY, STOP = 12, 11


def next_token(kv, choice):
    return hash((*kv, choice)) % VOCABULARY


def logprob(kv, token):
    return -float(hash((*kv, token)) % 1000)


class Echo:
    """A guide: 3 must be followed by 4, 5 and 6."""

    def mask(self):
        return np.array([-1], np.int32)

    def accept(self, token):
        return [4, 5, 6] if token == 3 else []


def answer_alone(submit, choice, guided):
    """The scores of the prompt's tokens after the first, and of the answer's."""
    prompt, kv, scores, forced = submit.request.prompt_token_ids, [], [], []
    token = prompt[0]
    for index in range(1, len(prompt) + submit.request.sampling.max_tokens):
        kv.append(hash((kv[-1] if kv else 0, token)))
        if index < len(prompt):
            token = prompt[index]
        elif forced:
            token = forced.pop(0)
        else:
            token = next_token(kv, choice)
            forced = Echo().accept(token) if guided else []
        scores.append(Score(token, logprob(kv, token), None))
        if index >= len(prompt) and token == STOP:
            break
    return scores[: len(prompt) - 1], scores[len(prompt) - 1 :]


class ToyRunner:
    """Runs a step only when its results are asked for, as late as a real device may."""

    def __init__(self, block_size):
        self.size = block_size
        self.history, self.tables, self.choices, self.blocks = {}, {}, {}, {}
        self.queued = deque()

    def forward(self, batch):
        self.queued.append(batch)

    def sample(self, batch, masks):
        return lambda: self.run(self.queued.popleft(), masks)

    def slot(self, row, position):
        return self.tables[row][position // self.size], position % self.size

    def run(self, batch, masks):
        for row, _, choice in batch.joins:
            self.choices[row] = choice
        for table, changes in ((self.history, batch.new_tokens), (self.tables, batch.new_blocks)):
            for row, first, values in changes:
                table.setdefault(row, {}).update(enumerate(values, first))
        for source, target in batch.copies:
            self.blocks |= {(target, i): self.blocks.get((source, i)) for i in range(self.size)}
        spans = list(zip(batch.rows, batch.starts, batch.counts, batch.reads, batch.draws, strict=True))
        for row, start, count, _, _ in spans:
            for position in range(start, start + count):
                before = self.blocks[self.slot(row, position - 1)] if position else 0
                self.blocks[self.slot(row, position)] = hash((before, self.history[row][position]))
        scores = []
        for row, start, count, reads, draws in spans:
            for end in range(start + count - reads + 1, start + count + 1):
                kv = [self.blocks[self.slot(row, position)] for position in range(end)]
                if draws and end == start + count:
                    only = int(masks[row][0]) if row in masks else -1
                    self.history[row][end] = (
                        only.bit_length() - 1 if only > 0 else next_token(kv, self.choices[row])
                    )
                scores.append(Score(self.history[row][end], logprob(kv, self.history[row][end]), None))
        return scores


def new_engine(blocks=100, block_size=4, depth=1, policy=Priority, max_running=8, max_batch_tokens=64):
    tables = BlockTables(BlockPool(blocks), block_size)
    scheduler = Scheduler(
        tables, policy(), identity="toy", max_running=max_running, max_batch_tokens=max_batch_tokens
    )
    return Engine(None, scheduler, ToyRunner(block_size), depth)


def new_submit(key, prompt, priority=0, cache_salt=None, stop=(), **params):
    request = Request(
        prompt_token_ids=prompt, sampling=SamplingParams(**params), priority=priority, cache_salt=cache_salt
    )
    return Submit(key, request, frozenset(stop), VOCABULARY)


def run_out(engine):
    updates = []
    while engine.scheduler.busy:
        updates += engine.step()
    return updates


def simulate(seed):
    rng = random.Random(seed)
    size, blocks = rng.choice([(1, 30), (3, 12), (4, 9), (4, 60), (16, 3)])
    engine = new_engine(
        blocks,
        size,
        rng.choice([1, 2, 3]),
        rng.choice([FirstCome, Priority]),
        rng.choice([1, 3, 9]),
        rng.choice([1, 7, 64]),
    )
    stems = [rng.choices(range(STOP), k=24) for _ in range(3)]
    submits, guided, aborted, got, ends, openings = {}, set(), set(), {}, Counter(), {}
    for _ in range(20_000):
        while len(submits) < 25 and rng.random() < 0.3:
            key = len(submits)
            prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(range(STOP), k=rng.randint(0, 2))
            params = {"n": rng.choice([1, 1, 4]), "prompt_logprobs": rng.choice([None, None, 0])}
            params["max_tokens"] = rng.randint(0, min(size * blocks - len(prompt), 20))
            submits[key] = new_submit(key, prompt, rng.randint(0, 2), stop=[STOP], **params)
            guided |= {key} if rng.random() < 0.2 else set()
            engine.add(submits[key], [Echo() for _ in range(params["n"])] if key in guided else [])
        if submits and rng.random() < 0.03:
            aborted.add(key := rng.randrange(len(submits)))
            engine.scheduler.abort(key)
        if rng.random() < 0.01:
            engine.scheduler.tables.pool.forget()
        for update in engine.step():
            name = update.key, update.choice
            assert update.key not in aborted and not ends[name]
            assert (update.opening is None) == (name in got)
            openings.setdefault(name, update.opening)
            got.setdefault(name, []).extend(update.scores)
            ends[name] += update.finish_reason is not None
        engine.scheduler.audit()
        if len(submits) == 25 and not engine.scheduler.busy:
            break

    assert not engine.scheduler.busy
    assert engine.scheduler.stats.kv_blocks_used == engine.scheduler.stats.waiting == 0
    for key, submit in submits.items():
        for choice in range(submit.request.sampling.n):
            prompt_scores, answer = answer_alone(submit, choice, key in guided)
            if key in aborted and not ends[key, choice]:
                assert got.get((key, choice), []) == answer[: len(got.get((key, choice), []))]
                continue
            assert (ends[key, choice], got[key, choice]) == (1, answer)
            if choice == 0 and submit.request.sampling.prompt_logprobs is not None:
                assert openings[key, 0].prompt_scores == prompt_scores
    return engine.scheduler.stats


@pytest.mark.parametrize("batch", range(4))
def test_every_request_ends_once_with_the_answer_that_it_has_alone(batch):
    runs = [simulate(seed) for seed in range(batch * 100, batch * 100 + 100)]
    assert sum(stats.preemptions for stats in runs) > 50
    assert sum(stats.prompt_tokens_cached for stats in runs) > 1000


@pytest.mark.parametrize("budget", [7, 1000])
def test_a_prefix_that_arrives_many_times_at_once_is_computed_once(budget):
    engine = new_engine(max_batch_tokens=budget)
    for key in range(6):
        engine.add(new_submit(key, [1] * 40 + [key], max_tokens=3))
    run_out(engine)
    assert engine.scheduler.stats.prompt_tokens_computed == 40 + 6


def test_choices_share_their_prompt_to_the_last_token():
    engine = new_engine()
    engine.add(new_submit(0, [1] * 23, n=5, max_tokens=9))
    run_out(engine)
    assert engine.scheduler.stats.prompt_tokens_computed == 23 + 4


def test_salts_do_not_share():
    engine = new_engine()
    for key, salt in enumerate(["a", "b", None, "a"]):
        engine.add(new_submit(key, [1] * 9, cache_salt=salt, max_tokens=1))
    assert [update.opening.cached_tokens for update in run_out(engine)] == [0, 0, 0, 8]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("policy", "order"), [(FirstCome, [0, 1, 2]), (Priority, [2, 0, 1])])
def test_an_urgent_request_takes_a_running_ones_place(policy, order, depth):
    engine = new_engine(policy=policy, max_running=1, depth=depth)
    engine.add(new_submit(0, [1, 2], max_tokens=10))
    engine.add(new_submit(1, [3, 4], max_tokens=2))
    engine.step()
    engine.add(new_submit(2, [5, 6], priority=-1, max_tokens=2))
    assert [update.key for update in run_out(engine) if update.finish_reason] == order
