"""The check of public names, on a small repository of its own, and the check of siblings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / ".ci/check_api.py"
RELEASED = "class Pool:\n    size = 1\n    def take(self, count): ...\ndef helper(): ...\n"


@pytest.fixture
def check(tmp_path):
    (source := tmp_path / "packages/toy/src/octavo_toy").mkdir(parents=True)
    (source / "__init__.py").write_text("from octavo_toy.pool import Pool\n__all__ = ['Pool']\n")
    (source / "pool.py").write_text(RELEASED)
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in ("init -q", "add .", "commit -qm first"):
        subprocess.run([*git, *words.split()], check=True)

    def check(old, new, *tags):
        for tag in tags:
            subprocess.run([*git, "tag", tag], check=True)
        (source / "pool.py").write_text(RELEASED.replace(old, new))
        return subprocess.run([sys.executable, CHECK], cwd=tmp_path, capture_output=True, text=True)

    return check


def test_without_a_tag_it_says_that_it_checked_nothing(check):
    done = check("take", "grab", "octavo-other-v1.0")
    assert done.returncode == 0 and "octavo-toy: NOT CHECKED" in done.stdout, done


@pytest.mark.parametrize(("old", "new"), [("take", "grab"), ("count", "count, must")])
def test_a_break_since_the_newest_tag_fails(check, old, new):
    done = check(old, new, "octavo-toy-v0.9.0", "octavo-toy-v0.10.0")
    assert done.returncode == 1 and "1 breaking changes since octavo-toy-v0.10.0" in done.stdout, done
    assert "Pool.take" in done.stdout


def test_additions_and_private_changes_pass(check):
    done = check("count): ...\ndef helper", "count, may=0): ...\ndef other", "octavo-toy-v0.1.0")
    assert done.returncode == 0 and "0 breaking changes" in done.stdout, done


@pytest.mark.parametrize("module", ["octavo", "octavo_backend", "octavo_comm", "octavo_kv_cache"])
def test_a_sibling_outside_its_range_stops_the_import(tmp_path, module):
    (folder := tmp_path / "octavo_protocol-9.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: octavo-protocol\nVersion: 9.0\n")
    command, environment = (
        [sys.executable, "-c", f"import {module}"],
        os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    last = subprocess.run(command, env=environment, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "needs octavo-protocol" in last and "but 9.0 is installed. Run: pip install" in last
