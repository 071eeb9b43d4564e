"""Measures the KV transports between two processes, beside a bare grpcio stream and memcpy.

Every contender reads the same amount of memory, too much for the processor's caches. They take turns, and
each figure is the median of the rounds that follow one to warm up.
"""

import argparse
import mmap
import multiprocessing
import os
import platform
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection as Pipe

import grpc
import xxhash

from octavo_comm import Connection, Demand, Identity, Options, connect, serve
from octavo_protocol import KVLayout, OctavoError

# The bare stream gets the better of these two message sizes.
BARE_SIZES = (2**18, 2**20)
LAYOUTS = {
    "SmolLM2-135M": KVLayout(layers=30, kv_heads=3, head_size=64, block_size=16, dtype="bfloat16"),
    "Llama-3-8B": KVLayout(layers=32, kv_heads=8, head_size=128, block_size=16, dtype="bfloat16"),
}


def make_pool(size: int) -> memoryview:
    """Random bytes, aligned as a tensor's are."""
    pool = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    pattern = random.Random(0).randbytes(1_000_003)
    for at in range(0, size, len(pattern)):
        pool[at : at + len(pattern)] = pattern[: size - at]
    return pool


class Memory:
    """Blocks that lie end to end. A name is a block's number."""

    def __init__(self, data: memoryview, block_bytes: int) -> None:
        self.data = data
        self.block_bytes = block_bytes

    def read(self, demand: Demand, start: int, into: memoryview) -> int:
        size = self.block_bytes
        for place in range(len(into) // size):
            at = int.from_bytes(demand.names[start + place]) * size
            into[place * size : (place + 1) * size] = self.data[at : at + size]
        return len(into) // size

    def finish(self, demand: Demand, error: OctavoError | None) -> None:
        pass

    def release(self, ticket: str) -> None:
        pass


def hold(identity: Identity, size: int, pipe: Pipe) -> None:
    data = make_pool(size)
    messages = {step: [bytes(data[at : at + step]) for at in range(0, size, step)] for step in BARE_SIZES}
    stream: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_stream_rpc_method_handler(
        lambda step, _: iter(messages[int(step)])
    )
    bare = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("bare", {"Get": stream})])
    port = bare.add_insecure_port("127.0.0.1:0")
    bare.start()
    with serve(Memory(data, identity.layout.block_bytes), identity) as listener:
        pipe.send((f"127.0.0.1:{port}", listener.address))
        pipe.poll(None)
    bare.stop(None)


def stream_bare(channel: grpc.Channel, step: int) -> None:
    get: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream("/bare/Get")
    for _ in get(b"%d" % step):
        pass


def pull_all(connection: Connection, buffers: list[memoryview], at_once: int) -> None:
    names = [number.to_bytes(32) for number in range(len(buffers))]
    pulls = [
        connection.pull("bench", names[first::at_once], buffers[first::at_once], timeout=60)
        for first in range(at_once)
    ]
    for pull in pulls:
        pull.wait()
        if pull.error:
            raise pull.error


def measure(layout: KVLayout, size: int, rounds: int, at_once: int) -> dict[str, float]:
    """Each contender's GB/s."""
    identity = Identity(weights_id="bench", numerics_id="bench", layout=layout)
    size -= size % layout.block_bytes
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    holder = context.Process(target=hold, args=(identity, size, far_end), daemon=True)
    holder.start()
    far_end.close()
    data, landing = make_pool(size), make_pool(size)
    checksum = xxhash.xxh3_128_digest(data)
    buffers = [landing[at : at + layout.block_bytes] for at in range(0, size, layout.block_bytes)]
    bare_address, address = pipe.recv()

    with ExitStack() as stack:

        def puller(transport: str, channels: int, pulls: int) -> Callable[[], None]:
            connection = connect(address, identity, transport=transport, options=Options(channels=channels))
            return partial(pull_all, stack.enter_context(connection), buffers, pulls)

        bare = stack.enter_context(grpc.insecure_channel(bare_address, [("grpc.enable_http_proxy", 0)]))
        contenders: dict[str, Callable[[], None]] = {
            **{f"bare grpcio, {step >> 10} KiB": partial(stream_bare, bare, step) for step in BARE_SIZES},
            "grpc": puller("grpc", 1, 1),
            f"grpc, {at_once} pulls, 1 channel": puller("grpc", 1, at_once),
            f"grpc, {at_once} pulls, {at_once} channels": puller("grpc", at_once, at_once),
            "memcpy": partial(landing.__setitem__, slice(None), data),
            "shm": puller("shm", 1, 1),
        }
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, run in contenders.items():
                for buffer in buffers:
                    buffer[:8] = bytes(8)  # So that an earlier contender's work cannot pass for this one's.
                start = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - start)
                if not name.startswith("bare") and xxhash.xxh3_128_digest(landing) != checksum:
                    raise SystemExit(f"{name} delivered wrong bytes")
    pipe.close()
    holder.join()
    return {name: size / statistics.median(times[1:]) / 1e9 for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=128, help="moved in each round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--channels", type=int, default=4, help="for the rows with several pulls at once")
    args = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} CPUs, grpcio {grpc.__version__}")
    for model, layout in LAYOUTS.items():
        speeds = measure(layout, args.mib * 2**20, args.rounds, args.channels)
        bare = max(speed for name, speed in speeds.items() if name.startswith("bare"))
        print(f"\n{model}: blocks of {layout.block_bytes >> 10} KiB")
        for name, speed in speeds.items():
            share = ""
            if name.startswith("grpc"):
                share = f"{speed / bare:5.0%} of the better bare stream (target 80%)"
            elif name == "shm":
                share = f"{speed / speeds['memcpy']:5.0%} of memcpy (target 50%)"
            print(f"  {name:28}{speed:6.2f} GB/s {share}")


if __name__ == "__main__":
    main()
