"""Steps as ACL graphs. Attention's lengths are host lists, so each replay first updates them in the graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from octavo_backend.npu.plan import Lengths

MOST_GRAPH_TOKENS = 256
"""With buckets that double, padding then fits in the one block that no sequence owns."""


@dataclass
class Trial:
    """What the ops of a step said of themselves when it first ran."""

    needs_host: bool = False
    stages: dict[object, Callable[[], Lengths | None]] = field(default_factory=dict)
    """For each cache: readies its buffers and returns the step's lengths, or None if it fits no graph."""


class Graphs:
    def __init__(self, torch_npu: Any) -> None:
        self._npu = torch_npu.npu
        self.trial = Trial()
        self.recording = False

    def capture(self, step: Callable[[], Tensor]) -> Callable[[int], Tensor]:
        """The first call runs the step plainly, as the warm-up for the second, which records it."""
        trial: Trial | None = None
        graph: Any = None
        result: Tensor

        def replay(rows: int) -> Tensor:
            nonlocal trial, graph, result
            if trial is None:
                self.trial = Trial()
                first = step()
                trial, self.trial = self.trial, Trial()
                return first
            if trial.needs_host or None in (lengths := [stage() for stage in trial.stages.values()]):
                return step()
            if graph is None:
                graph, result = self._record(step)
            if lengths:
                self._npu.current_stream().synchronize()  # The last replay may still be reading them.
                graph.update(cpu_update_input=lengths[:1])  # The caches of one step have the same spans.
            graph.replay()
            return result

        return replay

    def _record(self, step: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        graph, self.recording = self._npu.NPUGraph(), True
        try:
            # Other threads go on exporting and importing blocks meanwhile.
            with self._npu.graph(graph, auto_dispatch_capture=True, capture_error_mode="thread_local"):
                return graph, step()
        finally:
            self.recording = False
