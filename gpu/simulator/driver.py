"""Builds driver.cpp around the block mover's own source, in place of libcuda."""

import subprocess
import tempfile
from pathlib import Path

from simulator.state import state

_folder = tempfile.TemporaryDirectory()


def install():
    from octavo_kv_cache.cuda import nvrtc

    nvrtc.DRIVER = f"{_folder.name}/driver.so"
    source, include = Path(__file__).with_suffix(".cpp"), Path(nvrtc.__file__).parent
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", f"-I{include}", source, "-o", nvrtc.DRIVER], check=True)
    launch = nvrtc.Kernel.launch
    nvrtc.Kernel.launch = lambda *arguments: state.hollow or launch(*arguments)
