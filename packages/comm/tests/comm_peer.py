"""The second process of the tests: a holder or a puller. It reports on stdout, in lines of JSON.

A ticket is `BEHAVIOUR:N:ANYTHING`, and says what the holder does on reaching block N.
"""

import fcntl
import json
import socket
import struct
import sys
import threading
from collections import defaultdict

from comm_tools import Relay, block, buffers_for, identity, names_for

from octavo_comm import Options, connect, holder, serve, wire
from octavo_protocol import ErrorCode, OctavoError

printing = threading.Lock()


def report(event, ticket=None, **facts):
    with printing:
        print(json.dumps({"event": event, "ticket": ticket, **facts}), flush=True)


class ScriptedSource:
    def __init__(self, size):
        self.size = size
        self.gates = defaultdict(threading.Event)
        self.blocks_read = {}

    def read(self, demand, start, into):
        behaviour, at, _ = demand.ticket.split(":")
        count = len(into) // self.size
        if start < int(at):
            count = min(count, int(at) - start)
        elif behaviour == "lack":
            return 0
        elif behaviour == "expire":
            raise OctavoError(ErrorCode.KV_TRANSFER_FAILED, "the lease has expired", "ticket")
        elif behaviour == "crash":
            raise KeyError("a private detail")
        elif behaviour == "overcount":
            return count + 1
        elif behaviour == "wait" and start == int(at):
            gate = self.gates[demand.ticket]
            demand.on_cancel(gate.set)
            report("waiting", demand.ticket)
            gate.wait()
            if demand.cancelled:
                return 0
        for place, name in enumerate(demand.names[start : start + count]):
            into[place * self.size : (place + 1) * self.size] = block(name, self.size)
        self.blocks_read[demand.ticket] = start + count
        return count

    def finish(self, demand, error):
        read = self.blocks_read.pop(demand.ticket, 0)
        report("finish", demand.ticket, code=error and error.code, read=read)

    def release(self, ticket):
        if ticket.startswith("crash"):
            raise KeyError("a private detail")
        report("release", ticket)


def damage_after_checksum():
    """Flips a bit of a `corrupt` pull between the holder's checksum and the wire or ring."""
    fill, pack, last = holder.Outgoing.fill, wire.pack, threading.local()

    def spying_fill(pull, buffer):
        last.ticket, last.blocks = pull.ticket, fill(pull, buffer)
        return last.blocks

    def damaging_pack(header, payload=b""):
        if isinstance(header, wire.Chunk) and last.ticket.startswith("corrupt") and header.offset:
            last.blocks[7] ^= 1
        return pack(header, payload)

    holder.Outgoing.fill, wire.pack = spying_fill, damaging_pack


def raise_loopback():
    set_flags, up = 0x8914, 1
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_flags, struct.pack("16sH22x", b"lo", up))


def hold(transport, address="127.0.0.1:0", options=None, version=wire.VERSION, tunnel=None, **changes):
    wire.VERSION = version
    damage_after_checksum()
    if tunnel:
        raise_loopback()
    me = identity(**changes)
    source = ScriptedSource(me.layout.block_bytes)
    with serve(source, me, address, transport=transport, options=Options(**options or {})) as listener:
        if tunnel:
            Relay(listener.address, path=tunnel)
        report("ready", address=listener.address)
        for line in sys.stdin:
            source.gates[line.strip()].set()
    report("closed")


def pull(transport, address, ticket, count, timeout=60):
    with connect(address, identity(), transport=transport) as connection:
        connection.handshake(60)
        report("ready", address=address)
        sys.stdin.readline()
        progress = threading.Event()

        def stall(_):
            report("progress")
            progress.wait()

        connection.pull(ticket, names_for(count), buffers_for(count), timeout=timeout, on_progress=stall)
        sys.stdin.read()
        progress.set()


if __name__ == "__main__":
    {"hold": hold, "pull": pull}[sys.argv[1]](**json.loads(sys.argv[2]))
