"""Seconds that `octavo eval` and lm-eval's transformers backend take on two local tasks, loading left out.

    python benchmarks/evaluation.py [MODEL]

`choose` has MMLU's form: four lettered choices, behind the same five examples. `write` has GSM8K's: five
examples drawn anew for each question, and a written answer.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from octavo.api.frontend import Frontend
from octavo.bench.harness import HarnessModel
from octavo.config.settings import EngineSettings

TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}\n{{options}}\nAnswer:",
        "doc_to_choice": list("ABCD"),
        "doc_to_target": "right",
        "fewshot_config": {"sampler": "first_n"},
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{working}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 48, "do_sample": False},
    },
}
QUESTIONS = {"choose": 24, "write": 8}


def problem(rng):
    a, b, right = rng.randrange(10, 50), rng.randrange(10, 50), rng.randrange(4)
    return {
        "question": f"A shop sold {a} apples in the morning and {b} in the afternoon. How many did it sell?",
        "options": "\n".join(f"{letter}. {a + b + n - right}" for n, letter in enumerate("ABCD")),
        "right": right,
        "working": f"It sold {a} and then {b}, and {a} + {b} = {a + b}. The answer is {a + b}.",
    }


def write_tasks(folder):
    rng = random.Random(0)
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    for file in files.values():
        Path(file).write_text("\n".join(json.dumps(problem(rng)) for _ in range(50)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
    splits = {"test_split": "test", "fewshot_split": "train", "num_fewshot": 5}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | splits | task))


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    frontend = Frontend(model, EngineSettings(), own_process=True)
    sides = {"octavo": HarnessModel(frontend, model), "transformers": HFLM(model, device="cpu", batch_size=8)}
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder))
        manager = TaskManager(include_path=folder, include_defaults=False)
        for task, count in QUESTIONS.items():
            manager.load([task])  # So that neither side pays for preparing the data.
            for name, side in sides.items():
                start = time.perf_counter()
                results = simple_evaluate(side, tasks=[task], task_manager=manager, limit=count)
                print(f"{task:8}{name:14}{time.perf_counter() - start:6.1f} s", results["results"][task])
    frontend.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
