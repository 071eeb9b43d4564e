"""A long prompt's time to its first token: by prefill, and from the disk tier after a restart.

The server is killed, and the tier's files are dropped from the page cache. Also shown: what saving the
blocks costs a prefill, and what reading them costs a stream that runs beside it.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests-integration" / "split"))

from fleet_tools import Process, answer_of


def first_token(server, prompt):
    began = time.monotonic()
    done = server.post(
        "/v1/completions", prompt=prompt, max_tokens=1, seed=0, logprobs=1, return_token_ids=True
    )
    return time.monotonic() - began, answer_of(done)


def median_time(server, prompts):
    first_token(server.ready(), [1000] * 15)
    times, answers = zip(*(first_token(server, prompt) for prompt in prompts), strict=True)
    return statistics.median(times), answers


def forget_pages(folder):
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bare_read_seconds(folder):
    began = time.monotonic()
    for path in Path(folder).iterdir():
        path.read_bytes()
    return time.monotonic() - began


def gaps_beside(server, prompt):
    """Of a stream: alone, and while the prompt is fetched."""
    body = {"prompt": "It was", "max_tokens": 2000, "ignore_eos": True, "temperature": 0}
    with (
        contextlib.closing(server.events("/v1/completions", **body)) as events,
        ThreadPoolExecutor(1) as thread,
    ):
        times = (time.monotonic() for _ in events)
        alone = list(itertools.islice(times, 50))
        fetching = thread.submit(first_token, server, prompt)
        beside = list(itertools.takewhile(lambda _: not fetching.done(), times))
    return [[(b - a) * 1000 for a, b in itertools.pairwise(part)] for part in (alone, beside)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    extra, *prompts = (
        random.Random(seed).choices(range(1000, 30000), k=args.tokens) for seed in range(args.rounds + 1)
    )
    with Process("serve", args.model) as server:
        plain, expected = median_time(server, prompts)
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        Process("serve", args.model, "--disk-cache", folder) as server,
    ):
        saving, _ = median_time(server, prompts)
        first_token(server, extra)
        server.wait_until_empty()
        server.kill()
        forget_pages(folder)
        bare = bare_read_seconds(folder) / (args.rounds + 1)
        forget_pages(folder)
        server.start()
        restored, answers = median_time(server, prompts)
        assert answers == expected
        alone, beside = gaps_beside(server, extra)
    print(f"prefill: {plain:.3f} s; while saving to disk: {saving:.3f} s")
    print(f"from disk: {restored:.3f} s, {plain / restored:.1f} times sooner; its files alone: {bare:.3f} s")
    for name, gaps in (("alone", alone), ("beside a fetch", beside)):
        print(f"a stream's gaps {name}: median {statistics.median(gaps):.1f} ms, most {max(gaps):.1f}")


if __name__ == "__main__":
    main()
