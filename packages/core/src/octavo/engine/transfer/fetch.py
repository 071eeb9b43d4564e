"""Fills one sequence's reserved blocks, on a thread of its own."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from octavo.engine.transfer.dock import Bytes, Dock
from octavo.engine.transfer.peers import Peers, Signal
from octavo.engine.transfer.tiers import Tiers
from octavo_kv_cache import BlockHash
from octavo_protocol import HandOver, OctavoError

log = logging.getLogger(__name__)


@dataclass
class Fetch:
    found: list[int]
    """The blocks before those that are fetched."""
    reserved: list[int]
    names: list[BlockHash]
    """Of the reserved blocks."""
    hand_over: HandOver | None
    filled: int = 0
    signal: Signal = field(default_factory=Signal)

    def run(self, dock: Dock, tiers: Tiers | None, peers: Peers | None) -> None:
        """Whatever goes wrong, the first `filled` blocks are good, and the sequence computes the rest."""
        try:
            if tiers:
                self._take(dock, self._read(dock, tiers))
            if peers and self.hand_over and self.filled < len(self.names):
                self._take(dock, peers.pull(self.hand_over, self.names[self.filled :], self.signal))
        except Exception as error:
            if self.signal.cancelled:
                return
            dock.count("kv_transfer_failures")
            log.warning(
                "%d of a prompt's blocks are computed here, as they could not be fetched from %s: %s",
                len(self.names) - self.filled,
                self.hand_over.source if self.hand_over else "a tier",
                error,
                exc_info=not isinstance(error, OctavoError),
            )

    def _take(self, dock: Dock, pieces: Iterator[Bytes]) -> None:
        for piece in pieces:
            dock.fill(self.reserved[self.filled : self.filled + len(piece)], piece)
            self.filled += len(piece)

    def _read(self, dock: Dock, tiers: Tiers) -> Iterator[Bytes]:
        buffer = dock.buffer(1)
        for name in self.names:
            if self.signal.cancelled or not tiers.read(name, buffer[0].data):
                return
            dock.count("kv_tier_blocks_read")
            yield buffer
