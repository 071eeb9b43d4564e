"""Where blocks live on after the pool has evicted them."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict

from octavo_kv_cache.hashing import BlockHash
from octavo_protocol import OctavoError


class Tier(ABC):
    """Blocks of one size, by name. It may lose any of them at any time, but never gives wrong bytes.

    One thread calls `write`, `touch` and `clear`, while others call `read` and `in`.
    """

    @abstractmethod
    def __contains__(self, name: BlockHash) -> bool:
        """Asked between an engine's steps, so it must not wait for a disk or a network."""

    @abstractmethod
    def read(self, name: BlockHash, into: memoryview) -> bool:
        """Fills `into` and returns True, or is a miss and may leave anything there."""

    @abstractmethod
    def write(self, name: BlockHash, data: memoryview) -> None:
        """Keeps a copy if it can."""

    @abstractmethod
    def touch(self, name: BlockHash) -> None:
        """Counts as a use of the block, if it is here."""

    @abstractmethod
    def clear(self) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Lets go of what the tier holds open."""


class HostTier(Tier):
    """At most `size` bytes of blocks in this process's memory. The least recently used go first."""

    def __init__(self, size: int, block_bytes: int) -> None:
        check_room(size, block_bytes, "host_cache_size")
        self._capacity = size // block_bytes
        self._blocks: OrderedDict[BlockHash, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, name: BlockHash) -> bool:
        return name in self._blocks

    def read(self, name: BlockHash, into: memoryview) -> bool:
        if (data := self._blocks.get(name)) is None:
            return False
        into[:] = data
        return True

    def write(self, name: BlockHash, data: memoryview) -> None:
        with self._lock:
            if name not in self._blocks and len(self._blocks) == self._capacity:
                self._blocks.popitem(last=False)
            self._blocks[name] = bytes(data)

    def touch(self, name: BlockHash) -> None:
        with self._lock:
            if name in self._blocks:
                self._blocks.move_to_end(name)

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()

    def close(self) -> None:
        self.clear()


def check_room(size: int, entry_bytes: int, setting: str) -> None:
    if size < entry_bytes:
        raise OctavoError.invalid(
            f"{setting} is {size:,} bytes, and one block takes {entry_bytes:,}. Raise it.", setting
        )
