"""The holder's end of its lanes."""

import fcntl
import hmac
import mmap
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import xxhash

from octavo_comm import wire
from octavo_comm.holder import Holder, Outgoing
from octavo_comm.operation import log, spawn
from octavo_comm.shm.lane import SECRET_BYTES, Lane, ring_bytes
from octavo_protocol import OctavoError

_MAX_LANES = 2048
_KNOCK_SECONDS = 10


class ShmServer:
    def __init__(self, holder: Holder) -> None:
        # The offer travels in the gRPC handshake, behind its token and TLS. A puller that reaches the
        # socket proves with `knock` that it passed them, and `answer` proves that it has reached us.
        self.offer = {
            "socket": b"\0octavo-" + secrets.token_hex(16).encode(),
            "knock": secrets.token_bytes(SECRET_BYTES),
            "answer": secrets.token_bytes(SECRET_BYTES),
        }
        self._holder = holder
        self._lanes: dict[Lane, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.offer["socket"])
        self._socket.listen(socket.SOMAXCONN)
        self._acceptor = spawn("accept", self._accept)

    def close(self) -> None:
        self._closed.set()
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._socket.close()
        with self._lock:
            lanes = dict(self._lanes)
        for lane, thread in lanes.items():
            lane.hang_up()
            thread.join()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                lane = Lane(self._socket.accept()[0])
            except OSError as error:
                if not self._closed.wait(0.5):  # Out of descriptors, most likely, which may pass.
                    log.warning("cannot accept a shared-memory puller: %s", error)
                continue
            with self._lock:
                if len(self._lanes) < _MAX_LANES:
                    self._lanes[lane] = spawn("lane", self._run, lane)
                else:
                    lane.close()

    def _run(self, lane: Lane) -> None:
        try:
            lane.socket.settimeout(_KNOCK_SECONDS)
            if not hmac.compare_digest(lane.receive(SECRET_BYTES), self.offer["knock"]):
                return
            self._share_ring(lane)
            lane.socket.settimeout(None)
            try:
                while True:
                    self._serve(lane, wire.expect(lane.receive_header(), wire.Fetch))
            except OctavoError as error:
                lane.socket.settimeout(_KNOCK_SECONDS)
                lane.send(wire.pack(wire.Done(error.info)))
        except OSError as error:
            log.debug("a shared-memory lane ended: %s", error)
        finally:
            lane.close()
            with self._lock:
                del self._lanes[lane]

    def _share_ring(self, lane: Lane) -> None:
        layout = self._holder.identity.layout
        memory = os.memfd_create("octavo-kv", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(memory, ring_bytes(layout))
            # If one side could shrink it, the other would die of SIGBUS.
            fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            lane.use_ring(mmap.mmap(memory, 0), layout)
            socket.send_fds(lane.socket, [self.offer["answer"]], [memory])
        finally:
            os.close(memory)

    def _serve(self, lane: Lane, fetch: wire.Fetch) -> None:
        sent = freed = offset = 0
        with self._holder.serve(fetch) as pull, _watched(lane, pull):
            while blocks := pull.fill(lane.slots[sent % len(lane.slots)]):
                lane.send(wire.pack(wire.Chunk(offset, len(blocks), xxhash.xxh3_64_intdigest(blocks))))
                sent, offset = sent + 1, offset + len(blocks)
                if sent - freed == len(lane.slots):
                    freed += len(lane.receive(1))
        lane.send(wire.pack(wire.Done()))
        lane.receive(sent - freed)


@contextmanager
def _watched(lane: Lane, pull: Outgoing) -> Iterator[None]:
    """Ends the pull at a hang-up or its deadline, even while its thread waits for the source or a slot."""
    stop = os.eventfd(0)
    poll = select.poll()
    poll.register(lane.socket, select.POLLRDHUP)
    poll.register(stop, select.POLLIN)

    def watch() -> None:
        if stop not in dict(poll.poll(max(pull.deadline - time.monotonic(), 0) * 1000)):
            pull.hang_up()
            lane.hang_up()

    watcher = spawn("watch", watch)
    try:
        yield
    finally:
        os.eventfd_write(stop, 1)
        watcher.join()
        os.close(stop)
