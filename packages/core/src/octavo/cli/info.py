import json
import platform
from importlib.metadata import version
from typing import Annotated, Any

import typer
import yaml

from octavo.config import plugins

_PACKAGES = ("octavo-core", "octavo-backend", "octavo-kv-cache", "octavo-comm", "octavo-protocol")


def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show versions, devices, plugins and the kernels in use."""
    from octavo.engine.devices import choose_backend, survey_backends  # Imports torch.

    usable, problems = survey_backends()
    devices: dict[str, Any] = {name: {"available": False, "reason": why} for name, why in problems.items()}
    for name, kind in usable.items():
        backend = kind()
        devices[name] = {
            "available": True,
            "kernels": backend.kernels,
            "exact": backend.exact,
            "threads": backend.threads,
            "free_memory_bytes": backend.free_memory(),
        }
    facts = {
        "versions": {name: version(name) for name in (*_PACKAGES, "torch", "transformers")},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "device": choose_backend("auto").name,
        "devices": devices,
        "plugins": {group: plugins.plugin_names(group) for group in plugins.GROUPS},
    }
    print(json.dumps(facts, indent=2) if as_json else yaml.safe_dump(facts, sort_keys=False).rstrip())
