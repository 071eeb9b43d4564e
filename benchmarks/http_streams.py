"""How many streamed tokens a second the HTTP side carries, with a model too small to matter.

Each token is a chunk of its own. The client, the HTTP process and the engine share this machine.
Needs aiohttp, httpx and psutil.
"""

import argparse
import asyncio
import statistics
import time

import aiohttp
import psutil
from http_server import tiny_server

TARGET = 20_000
CHAT = [{"role": "user", "content": "Hi"}]
# Printable bytes only, so that no token waits for the rest of its character.
SAMPLING = {"ignore_eos": True, "temperature": 0, "logit_bias": {"64": 100}, "stream": True}
ROUTES = {
    "/v1/completions": (lambda n: {"prompt": "Hi", "max_tokens": n}, b'"text":"a"'),
    "/v1/chat/completions": (lambda n: {"messages": CHAT, "max_tokens": n}, b'"content":"a"'),
    "/v1/responses": (lambda n: {"input": "Hi", "max_output_tokens": n}, b'"delta":"a"'),
    "/v1/messages": (lambda n: {"messages": CHAT, "max_tokens": n}, b'"text":"a"'),
}


async def stream_all(url, path, streams, tokens):
    body, token_chunk = ROUTES[path]

    async def stream(session):
        async with session.post(url + path, json=body(tokens) | SAMPLING, raise_for_status=True) as response:
            if (got := (await response.read()).count(token_chunk)) != tokens:
                raise SystemExit(f"{path} sent {got} chunks of one token, not {tokens}")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(stream(session) for _ in range(streams)))


def measure(server, path, streams, tokens):
    """Tokens a second, and the CPU microseconds a token of the HTTP process and of the engine."""
    processes = [psutil.Process(server.process.pid), server.engine()]

    def clocks():
        return [time.perf_counter(), *(sum(process.cpu_times()[:2]) for process in processes)]

    before = clocks()
    asyncio.run(stream_all(server.url, path, streams, tokens))
    wall, *cpu = ((after - start) / (streams * tokens) for start, after in zip(before, clocks(), strict=True))
    return 1 / wall, *(seconds * 1e6 for seconds in cpu)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="of each stream")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tiny_server("--max-running", args.streams) as server:
        measure(server, "/v1/chat/completions", args.streams, 8)
        print(f"{'route':22}{'tokens/s':>10}{'of target':>11}{'HTTP µs':>9}{'engine µs':>11}")
        for path in ROUTES:
            rounds = [measure(server, path, args.streams, args.tokens) for _ in range(args.rounds)]
            rate, http, engine = map(statistics.median, zip(*rounds, strict=True))
            print(f"{path:22}{rate:10,.0f}{rate / TARGET:11.2f}{http:9.1f}{engine:11.1f}", flush=True)
        process = psutil.Process(server.process.pid)
        print(f"idle, the HTTP process uses {process.cpu_percent(3):.1f}% of a core")


if __name__ == "__main__":
    main()
