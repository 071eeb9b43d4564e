"""Latent attention (MLA), and how it is loaded.

The cache holds one vector for a token: its latent, then the part of its key that RoPE turns. Each head's
queries are taken into that space and its results out of it, in prefill as in decode: their bits agree.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo.models.spec import DecoderSpec
from octavo.models.weights import Modules
from octavo_backend import Backend, Norm, PagedCache, Weight


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    spec: DecoderSpec
    layer: int
    q_down: Weight | None
    q_norm: Norm | None
    q_up: Weight
    kv_down: Weight
    kv_norm: Norm
    into_latent: list[Weight]
    from_latent: list[Weight]
    rope: Tensor
    out: Weight

    def __call__(self, ops: Backend, x: Tensor, positions: Tensor, cache: PagedCache) -> Tensor:
        rank, turned = len(self.kv_norm.weight), self.rope.shape[1]
        q = ops.norm(ops.linear(x, self.q_down), self.q_norm) if self.q_down and self.q_norm else x
        q = ops.linear(q, self.q_up).unflatten(1, (self.spec.heads, -1))
        kv = ops.linear(x, self.kv_down)[:, None]
        ops.rope(q[..., -turned:], positions, self.rope)
        ops.rope(kv[..., rank:], positions, self.rope)
        q = ops.concat([ops.linear_by_head(q[..., :-turned], self.into_latent), q[..., -turned:]])
        kv = ops.concat([ops.norm(kv[..., :rank], self.kv_norm), kv[..., rank:]])
        x = cache.attend(self.layer, q, kv, kv, self.spec.layers[self.layer].attention)
        return ops.linear(ops.linear_by_head(x[..., :rank], self.from_latent).flatten(1), self.out)


def load_latent(spec: DecoderSpec, modules: Modules, index: int, table: Tensor | None) -> LatentAttention:
    hidden, heads, latent, rope = spec.hidden_size, spec.heads, spec.latent, spec.layers[index].rope
    assert latent and rope and table is not None
    own, norm = modules.under("self_attn"), replace(spec.norm, epsilon=latent.norm_epsilon)

    def order(plain: int, count: int) -> Tensor:
        rows = torch.arange(count * (plain + rope.size)).view(count, -1)
        return torch.cat([rows[:, :plain], rows[:, plain:][:, rope.order(rope.size)]], 1).flatten()

    q_rank, kv_rank, q_order = latent.q_rank, latent.kv_rank, order(latent.key_size, heads)
    up = own.read("kv_b_proj.weight", heads * (latent.key_size + latent.value_size), kv_rank)
    keys, values = up.unflatten(0, (heads, -1)).split([latent.key_size, latent.value_size], 1)
    return LatentAttention(
        spec=spec,
        layer=index,
        q_down=own.linear(["q_a_proj"], [q_rank], hidden, spec.qkv_bias) if q_rank else None,
        q_norm=own.norm("q_a_layernorm", norm, q_rank) if q_rank else None,
        q_up=own.linear(
            ["q_b_proj" if q_rank else "q_proj"], [len(q_order)], q_rank or hidden, order=q_order
        ),
        kv_down=own.linear(
            ["kv_a_proj_with_mqa"], [spec.head_size], hidden, spec.qkv_bias, order(kv_rank, 1)
        ),
        kv_norm=own.norm("kv_a_layernorm", norm, kv_rank),
        into_latent=[own.prepare(own.narrow("kv_b_proj", matrix.T)) for matrix in keys],
        from_latent=[own.prepare(own.narrow("kv_b_proj", matrix)) for matrix in values],
        rope=table,
        out=own.linear(["o_proj"], [hidden], heads * latent.value_size, spec.attention_out_bias),
    )
