"""Times of kernels as a step runs them: in a graph, on values that are not in the L2 cache."""

import numpy as np
import torch

from octavo_backend.cuda.limits import best_seconds
from octavo_kv_cache import cuda

BF16 = torch.bfloat16


def seconds(ops, work, repeats=1):
    """Of one `work(index)`, which returns a tensor."""

    def step():
        for index in range(repeats):
            result = work(index)
        return result[:1]

    replay = ops.capture(step)
    return best_seconds(lambda: replay(1), 3) / repeats


class Attention:
    """The last `count` tokens of each of `users` contexts, in several layers."""

    def __init__(self, ops, heads, dtype, users, context, count, layers=1):
        self.ops, self.heads, self.dtype, self.layers = ops, heads, dtype, layers
        self.spans = np.arange(users), np.full(users, context - count), np.full(users, count)
        self.tables = torch.randperm(users * -(-context // ops.block_size)).view(users, -1).int()
        self.on_card = self.tables.to(ops.device)
        shape = (layers, self.tables.numel(), 2, ops.block_size, *heads[1:])
        cache = torch.randn(shape, dtype=BF16, device=ops.device)
        if filled := context % ops.block_size:  # So that a kernel which reads past the end is found out.
            cache[:, self.on_card[:, -1], :, filled:] = torch.nan
        self.cache = cache.to(dtype)
        self.q = torch.randn(users * count, heads[0], heads[2], dtype=BF16, device=ops.device)
        self.flops = 4 * users * count * (context - count / 2) * heads[0] * heads[2]
        self.bytes = users * context * 2 * heads[1] * heads[2] * dtype.itemsize

    def work(self, tiling, last=None):
        """With `last`, only so many tokens at the end of the first context."""
        rows, starts, counts = self.spans
        spans = ([0], [starts[0] + counts[0] - last], [last]) if last else (rows, starts, counts)
        q = self.q[counts[0] - last : counts[0]] if last else self.q
        plan = cuda.Plan(*self.heads, self.dtype, len(q), self.ops.device, tiling)
        plan.update(*spans, self.tables.numpy(), self.ops.block_size)
        return lambda layer: cuda.paged_attention(
            q, self.cache[layer], self.on_card, plan, q.shape[2] ** -0.5
        )

    def seconds(self, tiling):
        return seconds(self.ops, self.work(tiling), self.layers)
