"""Compiles native/ once for each instruction set of this architecture. Also runs as a script."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
TARGET = ROOT / "src/octavo_backend/cpu"

# No contraction and no fast math: the compiler must not round one tile shape differently from another.
FLAGS = "-std=c++17 -O2 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -pthread"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
INSTRUCTION_SETS = {
    "x86_64": {
        "generic": "",
        "avx2": AVX2,
        "avx512": AVX512,
        "avx512_bf16": f"{AVX512} -mavx512bf16 -mavx512vnni",
    },
    "aarch64": {"generic": "", "neon": "-DOCTAVO_NEON", "neon_dot": "-DOCTAVO_NEON -march=armv8.2-a+dotprod"},
}


def compile_library(name: str, flags: str) -> Path | None:
    library = TARGET / f"kernels_{name}.so"
    unfinished = library.with_stem(f"{library.stem}_{os.getpid()}")
    # One unit, because parsing the intrinsics' header is most of the compile time.
    unit = "".join(f'#include "{source}"\n' for source in sorted(ROOT.glob("native/*.cpp")))
    options = f"{os.environ.get('CXX', 'c++')} {FLAGS} {flags} -shared -fPIC -fvisibility=hidden -x c++ -"
    try:
        subprocess.run([*shlex.split(options), "-o", unfinished], input=unit, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"warning: the {name} kernels were not built: {error}", file=sys.stderr)
        library.unlink(missing_ok=True)
        return None
    return unfinished.replace(library)  # A running process keeps the library that it has mapped.


def compile_all(only: list[str]) -> list[Path]:
    machine = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")
    sets = INSTRUCTION_SETS.get(machine, {"generic": ""})
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        built = pool.map(lambda name: compile_library(name, sets[name]), only or sets)
    return [library for library in built if library]


class KernelHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if libraries := compile_all([]):
            build_data["artifacts"] += [f"/{library.relative_to(ROOT)}" for library in libraries]
            build_data["pure_python"] = False
            # Loaded with ctypes, so one wheel serves every Python and every torch.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")


if __name__ == "__main__":
    sys.exit(not compile_all(sys.argv[1:]))
