"""The holder's half of a pull, whatever carries the bytes."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from octavo_comm import wire
from octavo_comm.interface import BlockSource
from octavo_comm.operation import Operation, as_octavo_error, call_safely, too_late
from octavo_comm.settings import Identity, check_same
from octavo_protocol import ErrorCode, KVLayout, OctavoError

# The puller's clock started first, so it hangs up a little before the deadline here.
_DEADLINE_SLACK = 0.05


def batch_bytes(layout: KVLayout, room: int) -> int:
    """How much a source is asked for at once: the whole blocks that fit `room`, and at least one."""
    return max(room // layout.block_bytes, 1) * layout.block_bytes


class Outgoing(Operation):
    """Implements `Demand`."""

    def __init__(self, fetch: wire.Fetch, source: BlockSource) -> None:
        super().__init__(fetch.timeout)
        if len(fetch.names) % wire.NAME_BYTES:
            raise wire.malformed(f"its names are not {wire.NAME_BYTES} bytes each")
        self.ticket = fetch.ticket
        self.names: Sequence[bytes] = tuple(
            fetch.names[at : at + wire.NAME_BYTES] for at in range(0, len(fetch.names), wire.NAME_BYTES)
        )
        self._source = source
        self._block_bytes = fetch.identity.layout.block_bytes
        self._blocks_read = 0

    def fill(self, buffer: memoryview) -> memoryview:
        """The start of `buffer`, holding the source's next blocks. It is empty when there are no more."""
        self.remaining()
        room = min(len(buffer) // self._block_bytes, len(self.names) - self._blocks_read)
        if not room:
            return buffer[:0]
        try:
            count = self._source.read(self, self._blocks_read, buffer[: room * self._block_bytes])
            if not 0 <= count <= room:
                raise ValueError(f"read returned {count}, with room for {room} blocks")
        except Exception as error:
            raise as_octavo_error(error, "the holder's block source") from None
        self.remaining()  # A source that gave up at the deadline must not pass for one that lacks a block.
        self._blocks_read += count
        return buffer[: count * self._block_bytes]

    def hang_up(self) -> None:
        if time.monotonic() > self.deadline - _DEADLINE_SLACK:
            self.end(too_late())
        else:
            self.end(OctavoError(ErrorCode.UNAVAILABLE, "the puller cancelled or went away."))


class Holder:
    def __init__(self, source: BlockSource, identity: Identity, max_pulls: int) -> None:
        self.source = source
        self.identity = identity
        self._max_pulls = max_pulls
        self._pulls: set[Outgoing] = set()
        self._lock = threading.Lock()
        self._closed = False

    @contextmanager
    def serve(self, fetch: wire.Fetch) -> Iterator[Outgoing]:
        """Admits a pull, and tells the source how it ended."""
        check_same(self.identity, fetch.identity)
        pull = Outgoing(fetch, self.source)
        self._admit(pull)
        try:
            yield pull
        except OctavoError as error:
            pull.end(error)
        except BaseException:
            pull.hang_up()
            raise
        finally:
            outcome = pull.end()
            call_safely(self.source.finish, pull, outcome)
            with self._lock:
                self._pulls.remove(pull)
        if outcome:
            raise OctavoError.from_info(outcome.info)

    def _admit(self, pull: Outgoing) -> None:
        with self._lock:
            if self._closed:
                raise _closing()
            if len(self._pulls) >= self._max_pulls:
                raise OctavoError(
                    ErrorCode.RESOURCE_EXHAUSTED,
                    f"the holder is serving {self._max_pulls} pulls already. Try later, or raise max_pulls.",
                )
            self._pulls.add(pull)

    def cancel_all(self) -> None:
        with self._lock:
            self._closed = True
            pulls = list(self._pulls)
        for pull in pulls:
            pull.end(_closing())


def _closing() -> OctavoError:
    return OctavoError(ErrorCode.UNAVAILABLE, "the holder is shutting down. Use another.")
