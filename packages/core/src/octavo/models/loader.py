"""From a checkpoint to a Decoder on a backend."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo.models.decoder import Decoder, Layer
from octavo.models.parts import Attention, Mlp
from octavo.models.rope import Rope
from octavo.models.spec import DecoderSpec
from octavo.models.weights import Modules
from octavo_backend import Norm, Weight


def load_decoder(
    config: Any, spec: DecoderSpec, model: Modules, context: int, on_layer: Callable[[], None]
) -> Decoder:
    names = spec.names
    ropes = {layer.rope for layer in spec.layers if layer.rope}
    tables = {rope: rope.table(config, context).to(model.backend.device) for rope in ropes}
    # The largest tensors come first, while there is most room for their unpacked copies.
    embedding, head = _vocabulary(spec, model)
    layers = []
    for index, layer in enumerate(spec.layers):
        modules = model.under(names.layer.format(index), transposed=names.transposed)
        layers.append(_layer(spec, modules, index, tables[layer.rope] if layer.rope else None))
        on_layer()
    return Decoder(
        spec=spec,
        backend=model.backend,
        embedding=embedding,
        embedding_norm=_norm(spec, model, names.embedding_norm),
        learned_positions=_positions(spec, model, names.positions) if names.positions else None,
        layers=layers,
        final_norm=_norm(spec, model, names.final_norm),
        head=head,
    )


def _vocabulary(spec: DecoderSpec, model: Modules) -> tuple[Weight, Weight]:
    names, shape = [spec.names.embedding, spec.names.head], (spec.vocab_size, spec.hidden_size)
    bias = model.read(f"{spec.names.head}.bias", spec.vocab_size) if spec.head_bias else None
    if not spec.tied_embeddings:
        return model.prepare(model.matrix(names[0], *shape)), model.prepare(
            model.matrix(names[1], *shape), bias
        )
    # Tied weights are stored under either name, or both. If the two differ, transformers unties them.
    stored = [name for name in names if model.tensors.has(f"{name}.weight")]
    tables = [model.matrix(name, *shape) for name in stored or names[:1]]
    head = model.prepare(tables[-1], bias)
    return head if len(tables) == 1 or torch.equal(*tables) else model.prepare(tables[0]), head


def _positions(spec: DecoderSpec, model: Modules, name: str) -> Weight:
    first = spec.names.first_position
    return model.prepare(model.matrix(name, first + spec.max_positions, spec.hidden_size)[first:])


def _layer(spec: DecoderSpec, modules: Modules, index: int, table: Tensor | None) -> Layer:
    names = spec.names
    return Layer(
        attention_norm=_norm(spec, modules, names.attention_norm),
        attention=_attention(spec, modules, index, table),
        attention_out_norm=_norm(spec, modules, names.attention_out_norm),
        mlp_norm=_norm(spec, modules, names.mlp_norm),
        mlp=_mlp(spec, modules, names.mlp_in, names.mlp_out, spec.mlp_size),
        mlp_out_norm=_norm(spec, modules, names.mlp_out_norm),
    )


def _attention(spec: DecoderSpec, modules: Modules, index: int, table: Tensor | None) -> Attention:
    names, hidden, rope = spec.names, spec.hidden_size, spec.layers[index].rope
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return Attention(
        spec=spec,
        layer=index,
        qkv=modules.linear(names.qkv, [queries, keys, keys], hidden, spec.qkv_bias, _qkv_order(spec, rope)),
        q_norm=_head_norm(spec, modules, names.q_norm, spec.heads, rope) if names.q_norm else None,
        k_norm=_head_norm(spec, modules, names.k_norm, spec.kv_heads, rope) if names.k_norm else None,
        rope=table,
        out=modules.linear([names.attention_out], [hidden], queries, spec.attention_out_bias),
    )


def _qkv_order(spec: DecoderSpec, rope: Rope | None) -> Tensor | None:
    """The stored rows as all queries, all keys and all values, with RoPE's pairs half a turn apart."""
    if not (spec.names.qkv_by_group or (rope and rope.interleaved)):
        return None
    rows = torch.arange((spec.heads + 2 * spec.kv_heads) * spec.head_size).view(-1, spec.head_size)
    if spec.names.qkv_by_group:
        parts = rows.unflatten(0, (spec.kv_heads, -1)).split([spec.heads // spec.kv_heads, 1, 1], 1)
        rows = torch.cat([part.flatten(0, 1) for part in parts])
    if rope:
        rows[: -spec.kv_heads] = rows[: -spec.kv_heads, rope.order(spec.head_size)]
    return rows.flatten()


def _head_norm(spec: DecoderSpec, modules: Modules, name: str, heads: int, rope: Rope | None) -> Norm:
    size = spec.head_size
    order = rope.order(size) if rope else torch.arange(size)
    if spec.qk_norm == "whole":
        order = (torch.arange(heads)[:, None] * size + order).flatten()
    if spec.qk_norm == "per_head":
        return modules.norm(name, replace(spec.norm, bias=False), heads, size, order=order)
    return modules.norm(name, spec.norm, len(order), order=order)


def _mlp(spec: DecoderSpec, modules: Modules, first: tuple[str, ...], second: str, size: int) -> Mlp:
    return Mlp(
        first=modules.linear(first, [size] * (2 if spec.gated_mlp else 1), spec.hidden_size, spec.mlp_bias),
        second=modules.linear([second], [spec.hidden_size], size, spec.mlp_bias),
        activation=spec.activation,
        gated=spec.gated_mlp,
    )


def _norm(spec: DecoderSpec, modules: Modules, name: str | None) -> Norm | None:
    return modules.norm(name, spec.norm, spec.hidden_size) if name else None
