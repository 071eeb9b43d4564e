"""The puller's end of its lanes."""

import hmac
import itertools
import mmap
import os
import select
import socket
import threading
from contextlib import suppress

from octavo_comm import wire
from octavo_comm.operation import Operation, too_late
from octavo_comm.puller import Incoming
from octavo_comm.shm.lane import SECRET_BYTES, SLOT_FREE, Lane, ring_bytes
from octavo_protocol import ErrorCode, KVLayout, OctavoError


class ShmClient:
    def __init__(self, layout: KVLayout, max_idle: int) -> None:
        self._layout = layout
        self._max_idle = max_idle
        self._idle: list[Lane] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        while lane := self.reuse():
            lane.close()

    def reuse(self) -> Lane | None:
        """An idle lane whose holder still lives."""
        with self._lock:
            while self._idle:
                lane = self._idle.pop()
                poll = select.poll()
                poll.register(lane.socket, select.POLLIN)
                if not poll.poll(0):
                    return lane
                lane.close()
        return None

    def open(self, offer: dict[str, bytes], operation: Operation) -> Lane | None:
        """A new lane, if the holder that made the offer shares our kernel and network namespace."""
        if not offer.keys() >= {"socket", "knock", "answer"} or not offer["socket"].startswith(b"\0octavo-"):
            raise wire.malformed("the offer of shared memory is not one of ours")
        lane = Lane(socket.socket(socket.AF_UNIX))
        descriptors: list[int] = []
        try:
            lane.socket.settimeout(operation.remaining())
            lane.socket.connect(offer["socket"])
            operation.on_cancel(lane.hang_up)
            lane.send(offer["knock"])
            answer, descriptors, _, _ = socket.recv_fds(lane.socket, SECRET_BYTES, 1)
            if descriptors and hmac.compare_digest(answer, offer["answer"]):
                ring = mmap.mmap(descriptors[0], ring_bytes(self._layout), prot=mmap.PROT_READ)
                lane.use_ring(ring, self._layout)
                return lane
        except OSError:
            operation.remaining()  # A timeout or a cancellation says nothing about the host.
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
            if not lane.slots:
                lane.close()
        return None

    def fetch(self, lane: Lane, pull: Incoming) -> None:
        pull.on_cancel(lane.hang_up)
        try:
            _drain(lane, pull)
        except TimeoutError:
            raise too_late() from None
        except OSError:
            pull.remaining()
            raise OctavoError(ErrorCode.UNAVAILABLE, "the holder went away. Check that it runs.") from None

    def put_back(self, lane: Lane, reusable: bool) -> None:
        with self._lock:
            if reusable and len(self._idle) < self._max_idle:
                self._idle.append(lane)
            else:
                lane.close()


def _drain(lane: Lane, pull: Incoming) -> None:
    request = pull.request()
    lane.socket.settimeout(request.timeout)
    lane.send(wire.pack(request))
    for turn in itertools.count():
        lane.socket.settimeout(pull.remaining())
        header = lane.receive_header()
        if not isinstance(header, wire.Chunk):
            pull.conclude(header)
            return
        pull.accept(header, lane.slots[turn % len(lane.slots)][: header.size])
        with suppress(ConnectionError):  # A holder that failed has left its last chunks and its reason.
            lane.send(SLOT_FREE)
