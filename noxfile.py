"""`nox` runs what CI runs. `nox -l` lists the rest."""

import os
import shutil
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests", "neon"]

PACKAGES = ["protocol", "kv-cache", "comm", "backend", "core"]
TEST_TOOLS = [
    *("pytest", "pytest-asyncio", "hypothesis", "httpx", "jsonschema", "rfc3339-validator"),
    *("openai", "anthropic", "langchain-openai", "langchain-anthropic"),
]


def install_octavo(session, *tools):
    """Real wheels, not editable ones, so that the tests see what users get."""
    # Set TORCH_REQUIREMENT to choose a torch first, such as a CPU build in place of the large default.
    if torch := os.environ.get("TORCH_REQUIREMENT"):
        session.install(*torch.split())
    paths = [f"./packages/{name}" for name in PACKAGES]
    session.install(*paths[:-1], f"{paths[-1]}[otel]", *tools)


@nox.session
def lint(session):
    """ruff, clang-format, mypy and import-linter."""
    install_octavo(session, "ruff", "clang-format", "mypy", "import-linter")
    session.install("types-PyYAML", "types-grpcio", "types-psutil")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    native = [*Path("packages/backend").glob("native/*"), *Path("packages/backend").glob("tests/neon/*.cpp")]
    session.run("clang-format", "--dry-run", "--Werror", *native)
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session):
    """Each package's tests, then the integration tests. Arguments after -- go to one pytest run instead."""
    install_octavo(session, *TEST_TOOLS)
    suites = [[f"packages/{name}"] for name in PACKAGES]
    suites.append(["tests-integration", "--ignore", "tests-integration/server/tools"])
    for suite in [session.posargs] if session.posargs else suites:
        session.run("pytest", "-q", *suite)


@nox.session
def neon(session):
    """The NEON kernels, cross-compiled and run under qemu-user."""
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        reason = "this needs Debian's g++-aarch64-linux-gnu and qemu-user"
        (session.error if os.environ.get("CI") else session.skip)(reason)
    session.install("pytest", "pytest-asyncio", "hatchling")
    session.run("pytest", "-q", "--noconftest", "packages/backend/tests/neon/check_neon.py")
