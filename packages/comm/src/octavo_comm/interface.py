"""What a transport offers, and what it asks of the side that holds the blocks.

On both sides the bytes go into a buffer that the other party names, and a pull says when that buffer is
free again. So a transport may hand out registered memory and let hardware write, as RDMA does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol, Self

from typing_extensions import Buffer

from octavo_comm.settings import Identity, Options
from octavo_protocol import OctavoError


class Demand(Protocol):
    """A pull, as its source sees it. The same hashable object is passed to every call for that pull."""

    ticket: str
    names: Sequence[bytes]
    deadline: float
    """On this process's `time.monotonic` clock."""

    @property
    def cancelled(self) -> bool:
        """Whether the puller cancelled or died, the deadline passed, or the listener closed."""

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once `cancelled` is true, which may be at once. Use it to wake a waiting read."""


class BlockSource(Protocol):
    """Called on the transport's threads, for several pulls at once. An OctavoError reaches the puller."""

    def read(self, demand: Demand, start: int, into: memoryview) -> int:
        """Writes the blocks of `demand.names[start:]`, back to back, and returns how many.

        `into` has room for a whole number of the blocks that remain, and is lent for this call only.
        Wait for the first block if it is still being computed, but not for more, nor past a cancellation.
        Returning 0 ends the pull, and the puller keeps what it has.
        """

    def finish(self, demand: Demand, error: OctavoError | None) -> None:
        """Called exactly once for each pull, after its last read. None means all that was read was sent."""

    def release(self, ticket: str) -> None:
        """A puller has no more use for `ticket`, which may be unknown, or still have a pull running."""


class Pull(Protocol):
    """A pull, as the puller sees it. Only `wait` blocks."""

    @property
    def received(self) -> int:
        """How many leading buffers hold checked blocks. They stay good whatever happens next."""

    @property
    def done(self) -> bool:
        """Until this is true, the buffers past `received` belong to the transport."""

    @property
    def error(self) -> OctavoError | None:
        """Why a pull that is done failed. A source that lacks a block is no failure."""

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for `done`, and returns it."""

    def cancel(self) -> None:
        """Makes the pull end soon, with `kv_transfer_failed`, unless it has ended."""


class _Closing(ABC):
    @abstractmethod
    def close(self) -> None:
        """Cancels the pulls in flight, and waits until they have ended. Not for use in a callback."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Listener(_Closing):
    address: str
    """HOST:PORT, with the port that was really bound."""


class Connection(_Closing):
    """Safe to share among threads. It connects on first use, and again after the holder restarts."""

    @abstractmethod
    def handshake(self, timeout: float = 10.0) -> str:
        """Blocks to check the holder, and names the transport that pulls take. Pulls make the same checks."""

    @abstractmethod
    def pull(
        self,
        ticket: str,
        names: Sequence[bytes],
        buffers: Sequence[Buffer],
        *,
        timeout: float,
        on_progress: Callable[[Pull], object] | None = None,
    ) -> Pull:
        """Starts to fetch each named block into its buffer, in order. Only a bad argument raises here.

        `on_progress` runs on the transport's thread when `received` grows, and when the pull is done.
        While it runs, the pull stands still.
        """

    @abstractmethod
    def release(self, ticket: str, *, timeout: float = 10.0) -> Future[None]:
        """Tells the source to let go of `ticket`, without blocking. `close` waits for it."""


class Transport(Protocol):
    """An entry point of the group `octavo.transports` names a class like this, built with no arguments."""

    def serve(self, source: BlockSource, identity: Identity, address: str, options: Options) -> Listener: ...

    def connect(self, address: str, identity: Identity, options: Options) -> Connection: ...
