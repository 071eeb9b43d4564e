"""From a folder to a Decoder on a backend."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from octavo.config import plugins
from octavo.models.checkpoint import Tensors
from octavo.models.decoder import Decoder, Layer
from octavo.models.folder import read_json
from octavo.models.rope import rope_table
from octavo.models.spec import DecoderSpec
from octavo_backend import Backend, Norm, Weight
from octavo_protocol import ErrorCode, OctavoError


def read_config(folder: Path) -> tuple[Any, DecoderSpec]:
    """transformers' config, and its family's reading of it."""
    written = read_json(folder / "config.json")
    model_type, families = written.get("model_type"), plugins.plugin_names(plugins.MODELS)
    if model_type not in families:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"the model type {model_type!r} is not supported. These are: {', '.join(families)}.",
        )
    if written.get("quantization_config"):
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            "quantized checkpoints are not supported. Use the model's unquantized one.",
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise OctavoError.invalid(
            f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}"
        ) from error
    spec: DecoderSpec = plugins.load_plugin(plugins.MODELS, model_type, "model type")(config)
    if spec.heads % spec.kv_heads:
        raise OctavoError.invalid(
            f"config.json has {spec.heads} heads, not a multiple of its {spec.kv_heads} KV heads."
        )
    return config, spec


class Loader:
    def __init__(self, spec: DecoderSpec, tensors: Tensors, backend: Backend, dtype: torch.dtype) -> None:
        self._spec = spec
        self._names = spec.names
        self._tensors = tensors
        self._backend = backend
        self._dtype = dtype

    def load(self, config: Any, context: int, on_layer: Callable[[], None]) -> Decoder:
        spec, names = self._spec, self._names
        positions: Weight | torch.Tensor
        if names.positions:
            positions = self._prepare(self._table(names.positions, spec.max_positions))
        else:
            positions = rope_table(config, spec.head_size, context).to(self._backend.device)
        # The largest tensors come first, while there is most room for their unpacked copies.
        embedding, head = self._vocabulary()
        layers = []
        for index in range(len(spec.layers)):
            layers.append(self._layer(names.layer.format(index) + "."))
            on_layer()
        return Decoder(
            spec=spec,
            backend=self._backend,
            embedding=embedding,
            positions=positions,
            layers=layers,
            final_norm=self._norm(names.final_norm, spec.hidden_size),
            head=head,
        )

    def _vocabulary(self) -> tuple[Weight, Weight]:
        names, rows = self._names, self._spec.vocab_size
        if not self._spec.tied_embeddings:
            return self._prepare(self._table(names.embedding, rows)), self._prepare(
                self._table(names.head, rows)
            )
        # Tied weights are stored under either name, or both. If the two differ, transformers unties them.
        stored = [name for name in (names.embedding, names.head) if self._tensors.has(f"{name}.weight")]
        tables = [self._table(name, rows) for name in stored or [names.embedding]]
        embedding = self._prepare(tables[0])
        same = len(tables) == 1 or torch.equal(*tables)
        return embedding, embedding if same else self._prepare(tables[1])

    def _layer(self, prefix: str) -> Layer:
        spec, names, hidden = self._spec, self._names, self._spec.hidden_size
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        inner = [spec.mlp_size] * (2 if spec.gated_mlp else 1)
        return Layer(
            attention_norm=self._norm(prefix + names.attention_norm, hidden),
            qkv=self._linear(prefix, names.qkv, [queries, keys, keys], hidden, spec.qkv_bias),
            q_norm=self._norm(prefix + names.q_norm, spec.head_size) if names.q_norm else None,
            k_norm=self._norm(prefix + names.k_norm, spec.head_size) if names.k_norm else None,
            attention_out=self._linear(
                prefix, [names.attention_out], [hidden], queries, spec.attention_out_bias
            ),
            mlp_norm=self._norm(prefix + names.mlp_norm, hidden),
            mlp_in=self._linear(prefix, names.mlp_in, inner, hidden, spec.mlp_bias),
            mlp_out=self._linear(prefix, [names.mlp_out], [hidden], spec.mlp_size, spec.mlp_bias),
        )

    def _linear(
        self, prefix: str, names: Sequence[str], outputs: list[int], inputs: int, biased: bool
    ) -> Weight:
        """One weight from a module for each of `outputs`, or from one module for them all."""
        modules = list(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True))
        read = self._tensors.read
        if self._names.transposed:
            parts = [read(f"{prefix}{name}.weight", inputs, rows).T for name, rows in modules]
        else:
            parts = [read(f"{prefix}{name}.weight", rows, inputs) for name, rows in modules]
        bias = torch.cat([read(f"{prefix}{name}.bias", rows) for name, rows in modules]) if biased else None
        return self._backend.prepare_weight(parts, bias, self._dtype)

    def _norm(self, name: str, size: int) -> Norm:
        def read(part: str) -> torch.Tensor:
            return self._tensors.read(f"{name}.{part}", size).to(self._backend.device, torch.float32)

        centered = self._spec.layer_norm
        return Norm(read("weight"), self._spec.norm_epsilon, read("bias") if centered else None, centered)

    def _table(self, name: str, rows: int) -> torch.Tensor:
        return self._tensors.read(f"{name}.weight", rows, self._spec.hidden_size)

    def _prepare(self, table: torch.Tensor) -> Weight:
        return self._backend.prepare_weight([table], None, self._dtype)
