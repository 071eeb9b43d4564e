"""Time and peak memory of `octavo run -i` on 10,000 lines and on 100,000, with a one-layer model.

python benchmarks/jobs.py [LINES...]
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests-integration/server"))
from serving import write_tiny_model


def measure(folder, lines):
    source, output = folder / f"{lines}.in", folder / f"{lines}.out"
    source.write_text("".join(json.dumps({"prompt": f"{n:06}"}) + "\n" for n in range(lines)))
    flags = ["--load-format", "random", "--threads", "1", "--max-tokens", "1"]
    job = psutil.Popen([sys.executable, "-m", "octavo", "run", folder, "-i", source, "-o", output, *flags])
    peak, began, cpu = 0, None, {}
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [job, *job.children()]
            peak = max(peak, sum(process.memory_info().rss for process in processes))
            cpu |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
        if began is None and output.exists() and output.stat().st_size:
            began, loading = time.monotonic(), sum(cpu.values())
        time.sleep(0.1)
    seconds = time.monotonic() - began
    with output.open() as rows:
        assert sum(json.loads(row)["error"] is None for row in rows) == lines
    busy = sum(cpu.values()) - loading
    print(f"{lines:7} lines: {seconds:.1f} s from the first row, {busy:.1f} s of CPU, {peak / 2**20:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for count in map(int, sys.argv[1:] or [10_000, 100_000]):
            measure(write_tiny_model(Path(name)), count)
