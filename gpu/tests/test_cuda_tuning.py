"""What the tuner may put into the table, and the engine's use of it."""

import json
from dataclasses import replace

import pytest
import shapes
import torch
import trials
from engine_tools import bits, params, start
from test_families import prompt

from octavo_backend.cuda import tiles
from octavo_kv_cache.cuda import attention
from octavo_kv_cache.cuda.launch import card


@pytest.fixture
def tune_tma(cuda, monkeypatch):
    """Returns the table, as its file would hold it, of a card on which TMA is quicker."""
    if card().capability < 90:
        pytest.skip("no TMA")
    monkeypatch.setattr(card(), "overlap", False)
    monkeypatch.setattr(tiles, "measured", dict)
    monkeypatch.setattr(trials.timing.Attention, "seconds", lambda _, own: 3 - own.short.tma - own.long.tma)

    def tune():
        bench, table = trials.Trials(cuda, [shapes.TOY], toy=True), {}
        bench.tma(shapes.heads(shapes.TOY), torch.bfloat16, table)
        return json.loads(json.dumps(table)), bench.inexact

    return tune


def test_an_engine_tuned_to_tma_answers_as_before(toy, tune_tma, monkeypatch):
    def answer():
        with start(toy[0], dtype="bfloat16", max_batch_tokens=40) as llm:
            return bits(llm.generate([prompt(35)], params(2, prompt_logprobs=None))[0])

    before, (table, inexact) = answer(), tune_tma()
    monkeypatch.setattr(tiles, "measured", lambda: table)
    tiling = tiles.attention_tiling(16, torch.bfloat16)
    assert (tiling.short.tma, tiling.long.tma, inexact) == (True, True, [])
    assert answer() == before


@pytest.mark.parametrize(("wide_seconds", "winner"), [(2, (64, True)), (0.5, (128, False))])
def test_tma_is_tried_against_tiles_too_wide_for_it(wide_seconds, winner, tune_tma, monkeypatch):
    wide = replace(tiles.attention_tiling(16, torch.bfloat16), keys=128)
    monkeypatch.setattr(tiles, "attention_tiling", lambda *_: wide)
    usual = trials.timing.Attention.seconds
    monkeypatch.setattr(
        trials.timing.Attention,
        "seconds",
        lambda case, own: wide_seconds if own == wide else usual(case, own),
    )
    table, inexact = tune_tma()
    (found,) = table["attention"].values()
    assert ((found["keys"], found["long"][3]), inexact) == (winner, [])


def test_tma_that_gives_other_bits_is_dropped(tune_tma, monkeypatch):
    describe = attention._described
    monkeypatch.setattr(attention, "_described", lambda block, *box: describe(block[1:], *box))
    table, inexact = tune_tma()
    (found,) = table["attention"].values()
    assert (found["short"][3], found["long"][3], len(inexact)) == (False, False, 2)
