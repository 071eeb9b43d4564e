"""Seconds from a command to its first token, and peak memory, beside a transformers pipeline script."""

import os
import statistics
import subprocess
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PIPELINE = f"""
from transformers import pipeline
chat = [{{"role": "user", "content": "Hello"}}]
answer = pipeline("text-generation", "{MODEL}")(chat, max_new_tokens=1)
print(answer[0]["generated_text"][-1]["content"], flush=True)
"""
COMMANDS = {
    "octavo run": [sys.executable, "-m", "octavo", "run", MODEL, "-p", "Hello", "--max-tokens", "1"],
    "transformers pipeline": [sys.executable, "-c", PIPELINE],
}


def measure(command):
    start = time.perf_counter()
    # Offline, so that neither side is charged for the network.
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=offline)
    assert child.stdout.read(1), f"no answer; is {MODEL} in the cache?"
    seconds = time.perf_counter() - start
    return seconds, os.wait4(child.pid, 0)[2].ru_maxrss / 1024


if __name__ == "__main__":
    rounds = [[measure(command) for command in COMMANDS.values()] for _ in range(3)]
    for name, runs in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        seconds, mebibytes = zip(*runs, strict=True)
        print(f"{name:22} first token {statistics.median(seconds):.1f} s, peak {max(mebibytes):.0f} MiB")
