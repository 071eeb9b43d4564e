"""`octavo eval` scores as lm-eval's transformers backend does."""

import contextlib
import json
import subprocess
import sys

import pytest
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from serving import CHAT_MODEL
from test_tool_lm_eval import QUESTIONS, TASKS

from octavo.api.frontend import Frontend
from octavo.bench.harness import HarnessModel
from octavo.config.settings import EngineSettings

ALL_TASKS = {
    "choose": TASKS["choose"] | {"num_fewshot": 2, "fewshot_split": "test"},
    "write": TASKS["write"],
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = folder / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, *choices in QUESTIONS))
    for name, task in ALL_TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        common = {"task": name, "test_split": "test", "doc_to_text": "text", **source}
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))
    return folder


@pytest.fixture(scope="module")
def ours():
    with contextlib.closing(Frontend(CHAT_MODEL, EngineSettings(dtype="float32"))) as frontend:
        yield HarnessModel(frontend, CHAT_MODEL)


@pytest.fixture(scope="module")
def theirs():
    return HFLM(CHAT_MODEL, dtype="float32", device="cpu", batch_size=8)


def evaluate(model, folder, **options):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return simple_evaluate(model, tasks=list(ALL_TASKS), task_manager=manager, bootstrap_iters=0, **options)


def scores(results):
    found = {(task, name): value for task, row in results["results"].items() for name, value in row.items()}
    return {key: value for key, value in found.items() if isinstance(value, float) and "stderr" not in key[1]}


def answers(results, task):
    return [answer for sample in results["samples"][task] for answer in sample["filtered_resps"]]


@pytest.mark.parametrize("in_chat", [False, True])
def test_scores_and_answers_equal_those_of_transformers(ours, theirs, folder, in_chat):
    our, their = (evaluate(model, folder, apply_chat_template=in_chat) for model in (ours, theirs))
    assert len(scores(our)) == 6 and scores(our) == pytest.approx(scores(their), rel=1e-3)
    assert answers(our, "write") == answers(their, "write")
    for mine, other in zip(answers(our, "choose"), answers(their, "choose"), strict=True):
        assert mine[0] == pytest.approx(other[0], abs=2e-3) and mine[1] == other[1]


def test_the_command_prints_those_scores(ours, folder):
    flags = ["--dtype", "float32", "--tasks", ",".join(ALL_TASKS), "--include-path", folder, "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "octavo", "eval", CHAT_MODEL, *flags], check=True, stdout=subprocess.PIPE
    )
    assert scores(json.loads(done.stdout)) == scores(evaluate(ours, folder))
