"""What every rank does, the engine's own too."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from octavo.engine.batch import Batch
from octavo.engine.messages import EngineInfo
from octavo.engine.runner import Runner
from octavo.models.groups import LayerGroups
from octavo.models.lora import Lora
from octavo.models.parallel.cuts import cut_lora
from octavo.models.parallel.decoder import ShardDecoder
from octavo.models.parallel.shard import Shard
from octavo_backend import Backend, Group, Meeting
from octavo_protocol import KVLayout


class Venue(NamedTuple):
    """Where the engine's store is."""

    host: str
    port: int
    seconds: float


@dataclass(frozen=True)
class Place:
    shard: Shard
    across: Group | None
    """The ranks of its stage."""
    along: Group | None
    """The rank at its place in each stage."""

    @classmethod
    def take(cls, shard: Shard, backend: Backend, venue: Venue, host: str) -> "Place":
        """Waits for the other ranks."""
        store = TCPStore(venue.host, venue.port, timeout=timedelta(seconds=venue.seconds))

        def join(name: str, rank: int, size: int) -> Group | None:
            meeting = Meeting(PrefixStore(name, store), rank, size, host, venue.seconds)
            return backend.group(meeting) if size > 1 else None

        across = join(f"stage {shard.stage}", shard.place, shard.width)
        return cls(shard, across, join(f"place {shard.place}", shard.stage, shard.stages))

    def abort(self) -> None:
        for group in filter(None, (self.across, self.along)):
            group.abort()


def own_layers(shard: Shard, layout: KVLayout) -> range:
    """Of a block. Without a pipeline, a block may hold one group of the layers."""
    return shard.layers if shard.stages > 1 else range(layout.layers)


class StageRunner(Runner):
    def __init__(self, model: ShardDecoder, info: EngineInfo, groups: LayerGroups, place: Place) -> None:
        shard, layout = place.shard, info.kv_layout
        layout = replace(layout, layers=len(own_layers(shard, layout)), kv_heads=len(shard.kv_heads))
        super().__init__(model, replace(info, kv_layout=layout), groups)
        self._incoming, self._shard, self._along = model.incoming, shard, place.along

    def run(self, batch: Batch, ids: NDArray[np.int32] | None = None) -> None:
        tokens, stage = sum(batch.counts), self._shard.stage
        if self._along and stage:
            self._along.receive(self._incoming[:tokens], stage - 1)
        super().run(batch, ids)
        if self._along and not self._shard.is_last:
            self._along.send(self.hidden[:tokens], stage + 1)

    def warm_up(self, only_largest: bool = False) -> None:
        if self._shard.is_last:
            super().warm_up(only_largest)
        else:
            self._capture_body(self.variants.plain, only_largest)

    def load_adapter(self, key: int, lora: Lora, only_largest: bool = False) -> None:
        """With no warm-up: if one rank refused the adapter, the others would wait for it in a collective."""
        self.variants.load(key, cut_lora(lora, self._shard))
