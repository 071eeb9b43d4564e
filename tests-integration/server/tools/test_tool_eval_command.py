"""`octavo eval` scores as lm-eval's transformers backend does."""

import json
import subprocess
import sys

import pytest
from serving import CHAT_MODEL
from test_tool_lm_eval import QUESTIONS, TASKS

FEW_SHOT = {"num_fewshot": 3, "fewshot_split": "test"}
ALL_TASKS = {
    "choose": TASKS["choose"] | FEW_SHOT,
    "write": TASKS["write"],
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


@pytest.mark.parametrize("how", [[], ["--apply-chat-template"]])
def test_scores_and_answers_equal_those_of_transformers(tmp_path, how):
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, *choices in QUESTIONS))
    for name, task in ALL_TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        common = {"task": name, "test_split": "test", "doc_to_text": "text", **source}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task))
    shared = ["--tasks", ",".join(ALL_TASKS), "--include-path", tmp_path, "--log-samples", *how]

    command = [sys.executable, "-m", "octavo", "eval", CHAT_MODEL, "--dtype", "float32", *shared]
    ours = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    model = ["--model", "hf", "--model_args", f"pretrained={CHAT_MODEL},dtype=float32", "--device", "cpu"]
    flags = ["--" + word[2:].replace("-", "_") if str(word).startswith("--") else word for word in shared]
    subprocess.run([sys.executable, "-m", "lm_eval", *model, "--output_path", tmp_path, *flags], check=True)
    [summary] = tmp_path.rglob("results_*.json")

    def answers(task):
        [file] = tmp_path.rglob(f"samples_{task}_*.jsonl")
        sides = ours["samples"][task], map(json.loads, file.read_text().splitlines())
        return ([answer for sample in side for answer in sample["filtered_resps"]] for side in sides)

    for task, scores in json.loads(summary.read_text())["results"].items():
        assert ours["results"][task] == pytest.approx(scores, rel=1e-3)
    our_texts, their_texts = answers("write")
    assert our_texts == their_texts and len(our_texts) == len(QUESTIONS)
    for (our, our_is_greedy), (their, is_greedy) in zip(*answers("choose"), strict=True):
        assert our == pytest.approx(float(their), abs=2e-3) and str(our_is_greedy) == str(is_greedy)
