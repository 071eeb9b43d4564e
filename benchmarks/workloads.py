"""Tokens a second of running OpenAI-compatible servers, on the workloads of docs/performance.md.

    python benchmarks/workloads.py http://127.0.0.1:8000 http://127.0.0.1:8080

The servers take turns on the same prompts, so that a noisy machine hits them alike.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx


class Workload(NamedTuple):
    users: int
    prompt: int
    answer: int
    prefix: int = 0

    @property
    def counted_tokens(self):
        return self.users * (self.prompt if self.answer == 1 else self.answer)


WORKLOADS = {
    "decode": Workload(1, 8, 128),
    "prefill": Workload(1, 512, 1),
    "long_prefill": Workload(1, 4096, 1),
    "batch": Workload(16, 128, 128),
    "agents": Workload(8, 32, 64, prefix=2048),
}


def rate(url, workload, seed):
    rng = random.Random(seed)
    prefix = [rng.randrange(1000, 30000) for _ in range(workload.prefix)]
    warm_up, *prompts = (
        prefix + [rng.randrange(1000, 30000) for _ in range(workload.prompt)]
        for _ in range(workload.users + 1)
    )
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
        fixed = {
            "model": client.get("/v1/models").json()["data"][0]["id"],
            "temperature": 0,
            "ignore_eos": True,
        }

        def complete(prompt, tokens=workload.answer):
            reply = client.post("/v1/completions", json=fixed | {"prompt": prompt, "max_tokens": tokens})
            assert reply.raise_for_status().json()["usage"]["completion_tokens"] == tokens

        complete(warm_up if prefix else warm_up[:8], 1)
        with ThreadPoolExecutor(workload.users) as pool:
            start = time.perf_counter()
            list(pool.map(complete, prompts))
            return workload.counted_tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.only:
        seeds = [random.random() for _ in range(args.rounds)]
        rounds = [[rate(url, WORKLOADS[name], seed) for url in args.urls] for seed in seeds]
        first, *others = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        print(f"{name:13}{first:8.1f}", *(f"{other:8.1f} (x{first / other:.2f})" for other in others))


if __name__ == "__main__":
    main()
