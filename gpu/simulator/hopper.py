"""Runs prefill.cu on the host, behind hopper.h."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from simulator import device
from simulator.state import state

_folder = tempfile.TemporaryDirectory()
_LAUNCH = """
extern "C" bool launch(int blocks, int count, const Half* q, const Half* keys, Half* out, const int* tables,
                       const int* plan, int query_step, int head_step, int table_step, float scale) {
    auto kernel = [&] { prefill(q, keys, out, tables, plan, query_step, head_step, table_step, scale); };
    for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        if (!run_block(count, blockIdx.x % 2, kernel)) return false;
    return true;
}
"""


class Kernel:
    def __init__(self, source):
        self._source = source

    @functools.cached_property
    def _launch(self):
        from octavo_kv_cache.cuda import prefill

        header, path = Path(__file__).with_suffix(".h"), f"{_folder.name}/{id(self)}.so"
        source = self._source.replace(prefill._read("hopper.cuh"), f'#include "{header}"\n') + _LAUNCH
        options = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique"]
        command = ["c++", *options, "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        launch = ctypes.PyDLL(path).launch  # Keeps the interpreter's lock, so that one runs at a time.
        launch.restype = ctypes.c_bool
        return launch

    def launch(self, grid, threads, stream, arguments):
        def work():
            assert self._launch(grid[0], threads, *arguments), "its threads wait for each other for ever"

        device.enqueue(work)


def install():
    from octavo_kv_cache.cuda import prefill

    @functools.cache
    def load(ordinal, *shape):
        assert state.capturing is None, "prefill.cu would compile during a capture"
        return Kernel(prefill.source(*shape))

    prefill._kernel = load
