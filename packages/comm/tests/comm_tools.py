"""Blocks that any process can compute from their names, child processes, and a relay."""

import json
import random
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from octavo_comm import Identity
from octavo_protocol import KVLayout

PATIENCE = 60
LAYOUT = {"layers": 3, "kv_heads": 2, "head_size": 64, "block_size": 16, "dtype": "bfloat16"}
BLOCK_BYTES = KVLayout(**LAYOUT).block_bytes


def identity(weights_id="weights-a", numerics_id="numerics-a", **layout):
    return Identity(weights_id=weights_id, numerics_id=numerics_id, layout=KVLayout(**LAYOUT | layout))


def block(name, size=BLOCK_BYTES):
    return random.Random(name).randbytes(size)


def names_for(count):
    return [secrets.token_bytes(32) for _ in range(count)]


def buffers_for(count, size=BLOCK_BYTES):
    return [bytearray(size) for _ in range(count)]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return value


class Transfer:
    """A pull of fresh names. `comm_peer` explains the script."""

    def __init__(self, connection, count, script="serve:0", timeout=PATIENCE, size=BLOCK_BYTES, **more):
        self.ticket = f"{script}:{secrets.token_hex(8)}"
        self.names, self.buffers, self.size = names_for(count), buffers_for(count, size), size
        self.pull = connection.pull(self.ticket, self.names, self.buffers, timeout=timeout, **more)

    def outcome(self):
        """How many blocks came, each checked here, and the error's code."""
        assert self.pull.wait(PATIENCE)
        for at in range(self.pull.received):
            same = self.buffers[at] == block(self.names[at], self.size)
            assert same, f"block {at} is wrong"
        return self.pull.received, self.pull.error and self.pull.error.code


class Peer:
    def __init__(self, role, prefix=(), **arguments):
        script = Path(__file__).with_name("comm_peer.py")
        command = [*prefix, sys.executable, script, role, json.dumps(arguments, default=str)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.events = []
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()
        until(lambda: self.events or self.process.poll() is not None)
        self.address = self.events[0]["address"]

    def _read(self):
        for line in self.process.stdout:
            self.events.append(json.loads(line))

    def seen(self, event, ticket=None):
        return [found for found in self.events if (found["event"], found["ticket"]) == (event, ticket)]

    def expect(self, event, ticket=None):
        (only,) = until(lambda: self.seen(event, ticket))
        return only

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.reader.join()
        self.process.stdin.close()
        self.process.stdout.close()


class Relay:
    """Forwards a local port, or a Unix socket at `path`, to HOST:PORT or to a Unix socket."""

    def __init__(self, target, path=None, flip_at=None):
        self.target, self.flip_at = target, flip_at
        self.accepted = 0
        self.replies = bytearray()
        family, local = (socket.AF_UNIX, path) if path else (socket.AF_INET, ("127.0.0.1", 0))
        self.socket = socket.create_server(local, family=family)
        self.address = path or f"127.0.0.1:{self.socket.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self.socket.accept()[0]
                self.accepted += 1
                if self.target.startswith("/"):
                    far = socket.socket(socket.AF_UNIX)
                    far.connect(self.target)
                else:
                    far = socket.create_connection(self.target.split(":"))
                threading.Thread(target=self._pump, args=(near, far, bytearray(), None), daemon=True).start()
                threading.Thread(
                    target=self._pump, args=(far, near, self.replies, self.flip_at), daemon=True
                ).start()

    def _pump(self, source, target, log, flip_at):
        with suppress(OSError), source:
            while data := bytearray(source.recv(2**16)):
                if flip_at and len(log) <= flip_at < len(log) + len(data):
                    data[flip_at - len(log)] ^= 1
                log += data
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
