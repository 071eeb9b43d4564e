from pathlib import Path

import pytest
import typer.main
import yaml

from octavo.cli import app
from octavo.config.router import RouterSettings
from octavo.config.server import ServerSettings
from octavo.config.sources import load_settings

OBJECTS = yaml.safe_load_all((Path(__file__).parents[2] / "deploy/split.yaml").read_text())
COMMANDS = [
    one["spec"]["template"]["spec"]["containers"][0]["args"] for one in OBJECTS if "template" in one["spec"]
]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[-1])
def test_the_manifests_commands_are_valid(words):
    name, *arguments = words
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    kind = RouterSettings if name == "route" else ServerSettings
    settings = load_settings(
        kind, {key: value or None for key, value in given.items() if key in kind.model_fields}
    )
    assert settings.host == "0.0.0.0"
