"""Checks one installed package. Run it outside the checkout, with only its declared dependencies."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OF_EXTRAS = {"triton", "PIL", "lm_eval", "matplotlib", "ray"}


def import_everything(module):
    """Finds an undeclared dependency, even of a module that is imported late."""
    assert ROOT / "packages" not in Path(module.__file__).parents, f"{module} is not an installed copy"
    for _, name, is_package in pkgutil.iter_modules(module.__path__, f"{module.__name__}."):
        try:
            child = (
                None if name.endswith("__main__") or ".kernels_" in name else importlib.import_module(name)
            )
        except ModuleNotFoundError as error:
            if error.name not in OF_EXTRAS and ".cuda" not in name:
                raise
        else:
            if child and is_package:
                import_everything(child)


def octavo(*arguments):
    return subprocess.check_output([Path(sys.executable).with_name("octavo"), *arguments], text=True)


def check(name):
    import_everything(
        importlib.import_module("octavo" if name == "core" else f"octavo_{name.replace('-', '_')}")
    )
    unwanted = {"core": None, "backend": "transformers"}.get(name, "torch")
    assert not (unwanted and find_spec(unwanted)), f"octavo-{name} brought in {unwanted}"
    example = re.search(r"```python\n(.*?)```", (ROOT / f"packages/{name}/README.md").read_text(), re.DOTALL)
    exec(example[1], {"__name__": "readme"})
    if name == "core":
        facts = json.loads(octavo("info", "--json"))
        assert facts["devices"]["cpu"]["available"] and not facts["broken_plugins"], facts
        question = ["-p", "What is the capital of France?", "--temperature", "0", "--max-tokens", "8"]
        answer = octavo("run", MODEL, "--device", "cpu", *question)
        assert "Paris" in answer, answer
        print(f"On the {facts['devices']['cpu']['kernels']} kernels: {answer.strip()}")


if __name__ == "__main__":
    check(sys.argv[1])
