"""`nox -s neon`: the NEON kernels under qemu-user, against the generic ones, which are held to torch."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PACKAGE = HERE.parents[1]


def results(compiler, flags, launcher, program):
    spec = importlib.util.spec_from_file_location("hatch_build", PACKAGE / "hatch_build.py")
    build = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(build)
    options = [*build.FLAGS.split(), *build.INSTRUCTION_SETS["aarch64"][flags].split(), "-static"]
    sources = [HERE / "exercise.cpp", *PACKAGE.glob("native/*.cpp")]
    subprocess.run([compiler, *options, "-I", PACKAGE / "native", *sources, "-o", program], check=True)
    lines = subprocess.run(
        [*launcher, program], check=True, capture_output=True, text=True
    ).stdout.splitlines()
    return {name: [float(value) for value in values] for name, *values in map(str.split, lines)}


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    return results("aarch64-linux-gnu-g++", "neon", ["qemu-aarch64"], tmp_path_factory.mktemp("neon") / "run")


def test_neon_agrees_with_the_generic_kernels(neon, tmp_path):
    generic = results("c++", "generic", [], tmp_path / "run")
    assert neon.keys() == generic.keys()
    for name, values in generic.items():
        assert neon[name] == pytest.approx(values, abs=1e-5), name


def test_neon_is_exact(neon):
    repeated = [name.removesuffix(":again") for name in neon if name.endswith(":again")]
    assert len(repeated) == 7
    for name in repeated:
        assert neon[name] == neon[f"{name}:again"], name
