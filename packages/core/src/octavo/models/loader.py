"""From a checkpoint to a Decoder on a backend."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from octavo.models.attention import load_attention
from octavo.models.decoder import Decoder, Layer
from octavo.models.latent import load_latent
from octavo.models.mlp import load_mlp
from octavo.models.quantized.quantizer import same
from octavo.models.rope import Rope
from octavo.models.spec import DecoderSpec
from octavo.models.weights import Modules
from octavo_backend import Norm, Weight


def load_decoder(
    config: Any, spec: DecoderSpec, model: Modules, context: int, on_layer: Callable[[], None]
) -> Decoder:
    tables = [rope.table(config, context).to(model.backend.device) for rope in _ropes(spec)]
    return assemble_decoder(spec, model, tables, on_layer)


def assemble_decoder(
    spec: DecoderSpec, model: Modules, ropes: list[Tensor], on_layer: Callable[[], None] = lambda: None
) -> Decoder:
    names, tables = spec.names, dict(zip(_ropes(spec), ropes, strict=True))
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
        ropes=ropes,
        dtype=model.dtype,
        targets=model.targets,
    )


def _ropes(spec: DecoderSpec) -> list[Rope]:
    return list(dict.fromkeys(layer.rope for layer in spec.layers if layer.rope))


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
    return head if len(tables) == 1 or same(*tables) else model.prepare(tables[0]), head


def _positions(spec: DecoderSpec, model: Modules, name: str) -> Weight:
    first = spec.names.first_position
    return model.prepare(model.read(f"{name}.weight", first + spec.max_positions, spec.hidden_size)[first:])


def _layer(spec: DecoderSpec, modules: Modules, index: int, table: Tensor | None) -> Layer:
    names = spec.names
    return Layer(
        attention_norm=_norm(spec, modules, names.attention_norm),
        attention=(load_latent if spec.latent else load_attention)(spec, modules, index, table),
        attention_out_norm=_norm(spec, modules, names.attention_out_norm),
        mlp_norm=_norm(spec, modules, names.mlp_norm),
        mlp=load_mlp(spec, modules, index),
        mlp_out_norm=_norm(spec, modules, names.mlp_out_norm),
    )


def _norm(spec: DecoderSpec, modules: Modules, name: str | None) -> Norm | None:
    return modules.norm(name, spec.norm, spec.hidden_size) if name else None
