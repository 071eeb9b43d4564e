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


def install_torch(session):
    """Set TORCH_REQUIREMENT to choose a torch first, such as a CPU build in place of the large default."""
    if torch := os.environ.get("TORCH_REQUIREMENT"):
        session.install(*torch.split())


def install_octavo(session, *tools):
    """Real wheels, not editable ones, so that the tests see what users get."""
    install_torch(session)
    paths = [f"./packages/{name}" for name in PACKAGES]
    session.install(*paths[:-1], f"{paths[-1]}[otel]", *TEST_TOOLS, *tools)


def outside_requirements():
    for name in PACKAGES:
        project = nox.project.load_toml(f"packages/{name}/pyproject.toml")["project"]
        for group in (project["dependencies"], *project.get("optional-dependencies", {}).values()):
            yield from (requirement for requirement in group if not requirement.startswith("octavo-"))


@nox.session
def lint(session):
    """ruff, clang-format, mypy and import-linter."""
    install_torch(session)
    tools = ["ruff", "clang-format", "mypy", "import-linter", "types-PyYAML", "types-grpcio", "types-psutil"]
    session.install(*outside_requirements(), *tools)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    native = [*Path("packages/backend").glob("native/*"), *Path("packages/backend").glob("tests/neon/*.cpp")]
    session.run("clang-format", "--dry-run", "--Werror", *native)
    session.run("mypy")
    session.run(
        "lint-imports", env={"PYTHONPATH": os.pathsep.join(f"packages/{name}/src" for name in PACKAGES)}
    )


@nox.session
def tests(session):
    """Each package's tests, then the integration tests. Arguments after -- go to one pytest run instead."""
    install_octavo(session)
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


@nox.session
def clients(session):
    """lm-eval, guidellm, schemathesis and a browser against a real server. Slow, and needs chromium."""
    install_octavo(session, "lm-eval[api,hf]", "guidellm", "schemathesis", "playwright")
    session.run("pytest", "-q", "tests-integration/server/tools", *session.posargs)
