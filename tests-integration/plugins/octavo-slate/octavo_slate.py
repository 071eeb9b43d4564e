"""An example of an Octavo backend, with blocks of 13 tokens and its own layouts for weights and KV."""

import torch

from octavo_backend import Backend, PagedCache, Weight
from octavo_protocol import ErrorCode, OctavoError


class SlateBackend(Backend):
    octavo_interface = 1
    name = "slate"
    preference = -1  # Below `reference`, so that `auto` never takes it.
    block_size = 13

    @classmethod
    def why_unavailable(cls):
        return None  # A real device would look for its driver here.

    @property
    def kernels(self):
        return f"slate 1, torch {torch.__version__}"

    def prepare_weight(self, parts, bias, dtype):
        matrix = torch.cat([part.to(dtype) for part in parts]).float()
        bias = None if bias is None else bias.to(dtype).float()
        return Weight(matrix.T.contiguous(), bias, *matrix.shape)

    def embed(self, ids, weight):
        return weight.data[:, ids].T.contiguous()

    def linear(self, x, weight):
        out = x @ weight.data
        return out if weight.bias is None else out + weight.bias

    def allocate(self, layout, blocks, *, heads, rows, context):
        return SlateCache(layout, blocks, rows, context, self.device)


class SlateCache(PagedCache):
    """Token t of block b lies in slot b * 13 + t, and slots are the last dimension."""

    def new_storage(self, blocks, device):
        layers, halves, size, heads, head_size = self.layout.block_shape
        return torch.zeros(layers, halves, heads, head_size, blocks * size, dtype=self.dtype, device=device)

    def slots_of(self, blocks):
        size = self.layout.block_size
        return (torch.tensor(blocks)[:, None] * size + torch.arange(size)).flatten()

    def plan(self, spans):
        """For each span: its rows of q, its positions, and the slots of its whole sequence."""
        self.work, first = [], 0
        for row, start, count in zip(spans.rows, spans.starts, spans.counts, strict=True):
            slots = self.slots_of(self.tables[row])[: start + count]
            self.work.append((slice(first, first + count), torch.arange(start, start + count), slots))
            first += count

    def attend(self, layer, q, k, v, options):
        if options.soft_cap or options.slopes:
            raise OctavoError(ErrorCode.NOT_IMPLEMENTED, "slate has no soft cap or ALiBi. Use --device cpu.")
        keys, values = self.data[layer]
        for tokens, positions, slots in self.work:
            keys[..., slots[positions]] = k[tokens].permute(1, 2, 0).to(self.dtype)
            values[..., slots[positions]] = v[tokens].permute(1, 2, 0).to(self.dtype)

        out = q.new_zeros(q.shape)
        for tokens, positions, slots in self.work:
            window = options.window or len(slots)
            seen = torch.arange(max(positions[0] - window + 1, 0), len(slots))
            grouped = q[tokens].unflatten(1, (self.layout.kv_heads, -1))
            scores = torch.einsum("thgd,hds->hgts", grouped, keys[..., slots[seen]].float()) * options.scale
            distance = positions[:, None] - seen
            scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
            mixed = torch.einsum("hgts,hds->thgd", scores.softmax(-1), values[..., slots[seen]].float())
            out[tokens] = mixed.flatten(1, 2)
        return out

    def copy(self, pairs):
        for source, target in pairs:
            self.data[..., self.slots_of([target])] = self.data[..., self.slots_of([source])]

    def export_blocks(self, blocks):
        ours = self.data[..., self.slots_of(blocks)].unflatten(-1, (len(blocks), -1))
        return ours.permute(4, 0, 1, 5, 2, 3).contiguous()  # Block, layer, K or V, token, head, size.

    def import_blocks(self, blocks, data):
        self.data[..., self.slots_of(blocks)] = data.permute(1, 2, 4, 5, 0, 3).flatten(-2)
