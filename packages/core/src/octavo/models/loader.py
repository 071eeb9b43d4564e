"""From a checkpoint to a Decoder on a backend."""

from collections.abc import Callable, Mapping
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
from octavo_backend import Backend, Norm, Weight


def load_decoder(
    config: Any, spec: DecoderSpec, model: Modules, context: int, on_layer: Callable[[], None]
) -> Decoder:
    return load_with_tables(spec, model, rope_tables(config, spec, context, model.backend), on_layer)


def load_with_tables(
    spec: DecoderSpec,
    model: Modules,
    tables: Mapping[Rope, Tensor],
    on_layer: Callable[[], None] = lambda: None,
) -> Decoder:
    # The largest tensors come first, while there is most room for their unpacked copies.
    vocabulary, layers = load_vocabulary(spec, model), []
    for index in range(len(spec.layers)):
        layers.append(load_layer(spec, model, index, index, tables))
        on_layer()
    return assemble_decoder(spec, model, tables, vocabulary, layers)


def assemble_decoder(
    spec: DecoderSpec,
    model: Modules,
    tables: Mapping[Rope, Tensor],
    vocabulary: tuple[Weight, Weight],
    layers: list[Layer],
) -> Decoder:
    names, (embedding, head) = spec.names, vocabulary
    return Decoder(
        spec=spec,
        backend=model.backend,
        embedding=embedding,
        embedding_norm=_norm(spec, model, names.embedding_norm),
        learned_positions=_positions(spec, model, names.positions) if names.positions else None,
        layers=layers,
        final_norm=_norm(spec, model, names.final_norm),
        head=head,
        ropes=list(tables.values()),
        dtype=model.dtype,
        targets=model.targets,
    )


def ropes_of(spec: DecoderSpec) -> list[Rope]:
    return list(dict.fromkeys(layer.rope for layer in spec.layers if layer.rope))


def rope_tables(config: Any, spec: DecoderSpec, context: int, backend: Backend) -> dict[Rope, Tensor]:
    return {rope: rope.table(config, context).to(backend.device) for rope in ropes_of(spec)}


def vocabulary_names(spec: DecoderSpec, model: Modules) -> tuple[str, str]:
    """The modules of the embedding and the head. Tied weights are stored under either name, or both."""
    names = [spec.names.embedding, spec.names.head]
    if spec.tied_embeddings:
        names = [name for name in names if model.tensors.has(f"{name}.weight")] or names[:1]
    return names[0], names[-1]


def head_bias(spec: DecoderSpec, model: Modules) -> Tensor | None:
    return model.read(f"{spec.names.head}.bias", spec.vocab_size) if spec.head_bias else None


def load_vocabulary(spec: DecoderSpec, model: Modules) -> tuple[Weight, Weight]:
    names, shape = vocabulary_names(spec, model), (spec.vocab_size, spec.hidden_size)
    if not spec.tied_embeddings:
        embedding = model.prepare(model.matrix(names[0], *shape))
        return embedding, model.prepare(model.matrix(names[1], *shape), head_bias(spec, model))
    tables = [model.matrix(name, *shape) for name in dict.fromkeys(names)]
    head = model.prepare(tables[-1], head_bias(spec, model))
    # If the two differ, transformers unties them.
    return head if len(tables) == 1 or same(*tables) else model.prepare(tables[0]), head


def _positions(spec: DecoderSpec, model: Modules, name: str) -> Weight:
    first = spec.names.first_position
    return model.prepare(model.read(f"{name}.weight", first + spec.max_positions, spec.hidden_size)[first:])


def load_layer(
    spec: DecoderSpec, model: Modules, index: int, stored: int, tables: Mapping[Rope, Tensor]
) -> Layer:
    """`stored` is its number in the checkpoint."""
    names, rope = spec.names, spec.layers[index].rope
    modules = model.under(names.layer.format(stored), transposed=names.transposed)
    table = tables[rope] if rope else None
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
