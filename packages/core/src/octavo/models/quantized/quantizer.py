"""The `quantize` setting: which matrices it narrows, and how far."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from octavo.models.spec import DecoderSpec
from octavo_backend import Backend, Quantized, Scheme
from octavo_protocol import ErrorCode, OctavoError

Matrix = Tensor | Quantized

_BITS = {"int8": 8, "fp8": 8, "int4": 4.5}

log = logging.getLogger(__name__)


def scheme_for(module: str, spec: DecoderSpec, scheme: Scheme) -> Scheme | None:
    """What a module, by its name in the checkpoint, gets under that setting. Routers never come here."""
    if module == spec.names.embedding and not spec.tied_embeddings:
        return None  # A token reads one row of it.
    return "int8" if scheme == "int4" and module.endswith(_sensitive(spec)) else scheme


def _sensitive(spec: DecoderSpec) -> tuple[str, ...]:
    """The few matrices that would cause most of the divergence at 4 bits."""
    names, count = spec.names, len(spec.layers)
    # An early MLP writes a model's few huge activations, and the last one takes them out again.
    layers = [*range(min(count // 4, 4)), count - 1]
    mlps = (f"{names.layer.format(index)}.{names.mlp_out}" for index in layers)
    return names.embedding, names.head, "kv_b_proj", *names.qkv[2:], *mlps


class Quantizer:
    """Serves the loading of one model. With no scheme, it leaves every matrix as it is."""

    def __init__(self, scheme: Scheme | None = None, spec: DecoderSpec | None = None) -> None:
        self.scheme = scheme
        self._spec = spec
        self._said: set[str] = set()

    def narrow(self, backend: Backend, module: str, matrix: Matrix) -> Matrix:
        scheme = scheme_for(module, self._spec, self.scheme) if self.scheme and self._spec else self.scheme
        return backend.quantize(matrix, scheme) if scheme and isinstance(matrix, Tensor) else matrix

    def widen(self, matrix: Matrix, reason: str) -> Tensor:
        if isinstance(matrix, Tensor):
            return matrix
        self._say(reason)
        return matrix.widen()

    def report(self, backend: Backend, parts: Sequence[Matrix]) -> None:
        """Logs why, if the backend is going to widen these parts of one weight."""
        quantized = [part for part in parts if isinstance(part, Quantized)]
        if quantized and len(quantized) < len(parts):
            self._say("they are fused with matrices that are not quantized")
        elif quantized and (reason := backend.why_widened(quantized)):
            self._say(reason)

    def weight_bytes(
        self, backend: Backend, spec: DecoderSpec, dtype: torch.dtype, stored: Mapping[Scheme, int] | None
    ) -> int:
        """About what the weights will take. `stored` is the size of a checkpoint that is quantized."""
        wide = spec.parameters * dtype.itemsize
        if stored and not any(_widens(backend, scheme) for scheme in stored):
            return min(wide, sum(stored.values()))
        if not self.scheme or _widens(backend, self.scheme):
            return wide
        head = spec.vocab_size * spec.hidden_size
        embedding = 0 if spec.tied_embeddings else head
        layers = spec.parameters - head - embedding
        return embedding * dtype.itemsize + head + int(layers * _BITS[self.scheme] / 8)

    def _say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            log_widening(reason)


def log_widening(reason: str) -> None:
    log.warning("Quantized weights are widened, which saves neither time nor memory: %s.", reason)


def check_scheme(scheme: Scheme | None, backend: Backend, model_type: str, native: bool) -> None:
    if scheme and not native:
        problem = (
            f"{model_type} has no native family, so it cannot be quantized to {scheme}. Leave quantize out."
        )
    elif scheme and scheme not in backend.quantizations:
        cure = f"Use {' or '.join(backend.quantizations)}." if backend.quantizations else "Leave it out."
        problem = f"quantize is {scheme}, which the {backend.name} backend does not have. {cure}"
    else:
        return
    raise OctavoError(ErrorCode.NOT_IMPLEMENTED, problem, "quantize")


def same(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)
    pieces = (slice(start, start + 4096) for start in range(0, len(first), 4096))
    return all(torch.equal(first[rows].widen(), second[rows].widen()) for rows in pieces)


def _widens(backend: Backend, scheme: Scheme) -> bool:
    if scheme not in backend.quantizations:
        return True
    return bool(backend.why_widened([backend.quantize(torch.ones(256, 256), scheme)]))
