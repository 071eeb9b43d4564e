"""A lane is a Unix socket and a ring of slots in shared memory. It carries one pull at a time.

The holder fills the slots in turn and sends a header for each; the puller answers with a byte when it has
emptied one. The socket's name is abstract and the memory has none, so the kernel frees both, however the
processes end. Either side cancels by hanging up.
"""

import mmap
import os
import socket
import sys
import threading
from contextlib import suppress

from octavo_comm import wire
from octavo_comm.holder import batch_bytes
from octavo_protocol import KVLayout

SUPPORTED = sys.platform == "linux" and hasattr(os, "memfd_create")
SECRET_BYTES = 32
SLOT_FREE = b"\x01"

_SLOT_BYTES = 2 * 2**20
_RING_BYTES = 8 * 2**20
# Large buffers start just past a page boundary, and x86 copies at half speed when the target lies a few
# bytes further into its page than the source. So the slots start in mid-page.
_FIRST_SLOT = 2048


def ring_bytes(layout: KVLayout) -> int:
    size = batch_bytes(layout, _SLOT_BYTES)
    return _FIRST_SLOT + max(_RING_BYTES // size, 2) * size


class Lane:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.slots: list[memoryview] = []
        self._closing = threading.Lock()  # A late hang-up must not hit a descriptor that was reused.

    def use_ring(self, ring: mmap.mmap, layout: KVLayout) -> None:
        view, size = memoryview(ring), batch_bytes(layout, _SLOT_BYTES)
        self.slots = [view[start : start + size] for start in range(_FIRST_SLOT, len(view), size)]

    def send(self, data: bytes) -> None:
        self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionResetError("the other side hung up")
            data += more
        return data

    def receive_header(self) -> wire.Header:
        size = int.from_bytes(self.receive(wire.LENGTH_BYTES), "little")
        if size > wire.MAX_FRAME_BYTES:
            raise wire.malformed(f"it has {size:,} bytes, and the limit is {wire.MAX_FRAME_BYTES:,}")
        return wire.unpack_header(self.receive(size))

    def hang_up(self) -> None:
        """Wakes whoever waits on the socket, on both sides. Any thread may call it."""
        with self._closing, suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()  # A forked child may still have the descriptor.
        with self._closing:
            self.socket.close()
        self.slots = []  # The ring is unmapped with its last view.
