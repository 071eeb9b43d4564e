"""The puller's half of a pull, whatever carries the bytes."""

import threading
from collections.abc import Callable, Sequence

import xxhash
from typing_extensions import Buffer

from octavo_comm import wire
from octavo_comm.interface import Pull
from octavo_comm.operation import Operation, call_safely
from octavo_comm.settings import Identity, check_text
from octavo_protocol import ErrorCode, OctavoError

# Small enough to be hashed from the processor's cache, and to hold the GIL only briefly while it is copied.
_PIECE_BYTES = 2**19


class Incoming(Operation):
    """Implements `Pull`."""

    def __init__(
        self,
        identity: Identity,
        ticket: str,
        names: Sequence[bytes],
        buffers: Sequence[Buffer],
        timeout: float,
        on_progress: Callable[[Pull], object] | None,
    ) -> None:
        super().__init__(timeout)
        check_text(ticket, "ticket")
        self._identity = identity
        self._ticket = ticket
        self._block_bytes = identity.layout.block_bytes
        self._names = _join_names(names)
        self._views = _byte_views(buffers, len(names), self._block_bytes)
        self._on_progress = on_progress
        self._offset = 0
        self._done = threading.Event()

    @property
    def received(self) -> int:
        return self._offset // self._block_bytes

    @property
    def done(self) -> bool:
        return self._done.is_set()

    @property
    def error(self) -> OctavoError | None:
        return self._failure if self.done else None

    def wait(self, timeout: float | None = None) -> bool:
        return self._done.wait(timeout)

    def cancel(self) -> None:
        self.end(OctavoError(ErrorCode.KV_TRANSFER_FAILED, "the pull was cancelled."))

    def request(self) -> wire.Fetch:
        return wire.Fetch(self._identity, self._ticket, self._names, self.remaining())

    def accept(self, chunk: wire.Chunk, payload: memoryview) -> None:
        self.remaining()
        offset, end = self._offset, self._offset + chunk.size
        if chunk.offset != offset or chunk.size != len(payload) or end > len(self._views) * self._block_bytes:
            raise wire.malformed("a chunk is out of place or of the wrong size")
        checksum = xxhash.xxh3_64()
        while payload:
            block, at = divmod(offset, self._block_bytes)
            piece = self._views[block][at : at + min(len(payload), _PIECE_BYTES)]
            piece[:] = payload[: len(piece)]
            checksum.update(piece)  # Of our copy, as the holder can still write to shared memory.
            payload, offset = payload[len(piece) :], offset + len(piece)
        if checksum.intdigest() != chunk.checksum:
            raise OctavoError(
                ErrorCode.KV_TRANSFER_FAILED,
                f"bad checksum at or after block {self.received}. Check the link and the holder's memory.",
            )
        before, self._offset = self.received, end
        if self._on_progress and self.received > before:
            call_safely(self._on_progress, self)

    def conclude(self, header: wire.Header) -> None:
        """Takes the header that follows the last chunk."""
        wire.expect(header, wire.Done)
        if self._offset % self._block_bytes:
            raise wire.malformed("the stream ends inside a block")

    def complete(self) -> None:
        """Gives the buffers back. Only the thread that writes to them may call this."""
        for view in self._views:
            view.release()
        self._done.set()
        if self._on_progress:
            call_safely(self._on_progress, self)


def _join_names(names: Sequence[bytes]) -> bytes:
    if len(names) > wire.MAX_BLOCKS:
        raise OctavoError.invalid(
            f"the pull has {len(names):,} blocks; the limit is {wire.MAX_BLOCKS:,}. Split it.", "names"
        )
    if not all(isinstance(name, bytes) and len(name) == wire.NAME_BYTES for name in names):
        raise OctavoError.invalid(f"each name must be a block's hash of {wire.NAME_BYTES} bytes.", "names")
    return b"".join(names)


def _byte_views(buffers: Sequence[Buffer], count: int, block_bytes: int) -> list[memoryview]:
    refusal = OctavoError.invalid(
        f"pass {count} buffers, one a name, each writable, contiguous and of {block_bytes:,} bytes.",
        "buffers",
    )
    try:
        views = [memoryview(buffer).cast("B") for buffer in buffers]
    except (TypeError, ValueError):
        raise refusal from None
    if len(views) != count or any(view.readonly or len(view) != block_bytes for view in views):
        raise refusal
    return views
