"""The KV cache in the panel layout of native/attention.cpp."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from octavo_backend.cache import AttentionOptions, PagedCache, Spans
from octavo_backend.cpu.library import DTYPES, PANEL, LayerCache, view
from octavo_backend.cpu.memory import reserve
from octavo_backend.cpu.runtime import Runtime, free_with
from octavo_protocol import ErrorCode, KVLayout, OctavoError

MOST_HEAD_SIZE = 256


class CpuCache(PagedCache):
    def __init__(
        self, runtime: Runtime, layout: KVLayout, blocks: int, heads: int, rows: int, context: int
    ) -> None:
        if layout.head_size > MOST_HEAD_SIZE or layout.block_size != PANEL:
            raise OctavoError(
                ErrorCode.NOT_IMPLEMENTED,
                f"the cpu backend takes blocks of {PANEL} and heads of up to {MOST_HEAD_SIZE}, not "
                f"{layout.block_size} and {layout.head_size}. Use --device reference.",
            )
        self._runtime = runtime
        self._heads = heads
        self._size = layout.head_size + -layout.head_size % PANEL
        self._depth = 2 if layout.dtype == "bfloat16" else 1
        super().__init__(layout, blocks, rows, context, torch.device("cpu"))
        self._plan = runtime.native.octavo_plan_new(
            layout.kv_heads, layout.head_size, self.tables.ctypes.data, self.tables.shape[1]
        )
        free_with(self, runtime.native.octavo_plan_free, self._plan)

    def new_storage(self, blocks: int, device: torch.device) -> Tensor:
        shape = (self.layout.layers, blocks, self.layout.kv_heads, 2, self._size * PANEL)
        return torch.from_numpy(reserve(math.prod(shape) * self.dtype.itemsize)).view(self.dtype).view(shape)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        raw = self.data.view(torch.uint8).numpy()  # numpy, so that torch's threads stay asleep.
        for source, target in pairs:
            raw[:, target] = raw[:, source]

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        canonical = self.data.new_empty(len(blocks), *self.layout.block_shape[:-1], self._size)
        for theirs, ours in self._halves(canonical, self.data[:, list(blocks)]):
            theirs.copy_(ours)
        return canonical[..., : self.layout.head_size].contiguous()

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        canonical = torch.nn.functional.pad(data, (0, self._size - self.layout.head_size))
        canonical[:, :, 1].nan_to_num_()  # The kernels rely on finite values.
        packed = self.data.new_empty(self.layout.layers, len(blocks), *self.data.shape[2:])
        for theirs, ours in self._halves(canonical, packed):
            ours.copy_(theirs)
        self.data[:, list(blocks)] = packed

    def plan(self, spans: Spans) -> None:
        arrays = [np.ascontiguousarray(x, np.int32) for x in (spans.rows, spans.starts, spans.counts)]
        self._runtime.native.octavo_plan_update(
            self._plan, self._heads, len(spans.rows), *(array.ctypes.data for array in arrays)
        )

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        out = self._runtime.empty(*q.shape)
        cache = LayerCache(self.data[layer].data_ptr(), DTYPES[self.dtype])
        arguments = (
            self._plan,
            cache,
            view(q),
            view(k),
            view(v),
            options.scale,
            options.window or 0,
            view(out),
        )
        self._runtime.launch(self._runtime.native.octavo_attend, len(q), *arguments)
        return out

    def _halves(self, canonical: Tensor, packed: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of both forms, with their dimensions in the same order: for the keys, then the values."""
        depth = self._depth
        # Packed keys are [layer, block, head, step, token, depth].
        keys = packed[:, :, :, 0].unflatten(3, (-1, PANEL, depth)).permute(1, 0, 4, 2, 3, 5)
        # Packed values are [layer, block, head, panel, step, lane, depth], where steps count tokens.
        values = (
            packed[:, :, :, 1].unflatten(3, (-1, PANEL // depth, PANEL, depth)).permute(1, 0, 4, 6, 2, 3, 5)
        )
        return [(canonical[:, :, 0].view(keys.shape), keys), (canonical[:, :, 1].view(values.shape), values)]
