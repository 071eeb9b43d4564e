"""lm-eval scores the server as it scores transformers."""

import json
import subprocess

import pytest
from serving import CHAT_MODEL, Server

QUESTIONS = [
    ("The capital of France is", "Paris", "Rome"),
    ("One, two, three,", "four", "nine"),
    ("The opposite of hot is", "cold", "green"),
    ("A baby cat is called a", "kitten", "calf"),
    ("Seventeen times thirteen is", "221", "231"),
    ("The capital of Burkina Faso is", "Ouagadougou", "Bamako"),
    ("The element with the symbol W is", "tungsten", "water"),
    ("After Tuesday comes", "Wednesday", "Monday"),
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n", "!", "?"], "max_gen_toks": 6, "do_sample": False},
    },
}


def evaluate(folder, model, arguments):
    """The scores, and what the model answered to each question."""
    out = folder / model
    command = ["lm_eval", "--model", model, "--model_args", arguments, "--tasks", ",".join(TASKS)]
    options = ["--include_path", folder, "--output_path", out, "--log_samples", "--batch_size", "4"]
    subprocess.run([*command, *options, "--device", "cpu"], check=True)
    [summary] = out.rglob("results_*.json")
    answers = {
        task: [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        for task in TASKS
        for samples in out.rglob(f"samples_{task}_*.jsonl")
    }
    return json.loads(summary.read_text())["results"], answers


def test_scores_equal_those_of_transformers(tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, *choices in QUESTIONS))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        common = {"task": name, "test_split": "test", "doc_to_text": "text", **source}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task))

    with Server(CHAT_MODEL, "--dtype", "float32") as server:
        address = f"base_url={server.ready().url}/v1/completions"
        scores, answers = evaluate(tmp_path, "local-completions", f"model={CHAT_MODEL},{address}")
    their_scores, their_answers = evaluate(tmp_path, "hf", f"pretrained={CHAT_MODEL},dtype=float32")

    assert scores == their_scores and scores["choose"]["acc,none"] > 0.5
    assert answers["write"] == their_answers["write"]
    ours, theirs = ([pair for pairs in side["choose"] for pair in pairs] for side in (answers, their_answers))
    assert len(ours) == 2 * len(QUESTIONS)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    assert [float(value) for value, _ in ours] == pytest.approx(
        [float(value) for value, _ in theirs], abs=2e-3
    )
