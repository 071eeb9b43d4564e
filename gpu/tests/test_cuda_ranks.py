"""One model on several cards, each with a process of its own."""

import pytest
from engine_tools import TOY, bits, params, start
from test_families import prompt, scores, their_scores


@pytest.mark.long
@pytest.mark.parametrize(
    "ranks",
    [{"pipeline_parallel": 2}, {"tensor_parallel": 2}, {"tensor_parallel": 3}],
    ids=["two stages", "two tensor ranks", "three"],
)
def test_ranks_agree_with_transformers_under_any_load(ranks, cards, make_checkpoint):
    cards(*ranks.values())
    folder, model = make_checkpoint(**TOY | {"hidden_size": 48, "num_attention_heads": 3})
    prompts = [prompt(5), prompt(2)]
    with start(folder, **ranks, max_batch_tokens=4, rank_timeout=60) as llm:
        together = llm.generate(prompts, params(2))
        alone = [llm.generate([ids], params(2), cache_salt="anew")[0] for ids in prompts]
    assert list(map(bits, together)) == list(map(bits, alone))
    assert (scores(alone[0]) - their_scores(model, alone[0])).abs().max() < 1e-4
