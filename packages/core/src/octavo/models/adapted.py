"""Adapters, applied from outside: the same decoder, on ops whose `linear` adds each row's changes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from octavo.models.decoder import Decoder
from octavo.models.lora import Lora, misfit
from octavo.models.weights import Target
from octavo_backend import Activation, Backend, LowRank, Weight
from octavo_protocol import ErrorCode, OctavoError

Adapter = Mapping[str, LowRank]
"""By module."""


def prepare_adapter(lora: Lora, model: Decoder) -> Adapter:
    pairs, matrices = lora.by_stored_name(model.spec.names.layer), []
    for module, (down, up) in pairs.items():
        target = _target(model, module)
        if (shape := (len(up), down.shape[1])) != (wanted := (target.outputs, target.weight.inputs)):
            raise misfit(module, shape, wanted)
        matrices += [down, up if target.order is None else up[target.order]]
    needed = sum(matrix.numel() for matrix in matrices) * model.dtype.itemsize
    if needed > (free := model.backend.free_memory()):
        raise no_room(f"the adapter needs {needed:,} bytes and {free:,} are free")
    weights = model.backend.prepare_adapter(matrices, model.dtype)
    return {
        module: LowRank(down, up, model.targets[module].first)
        for module, down, up in zip(pairs, weights[::2], weights[1::2], strict=True)
    }


def no_room(problem: str) -> OctavoError:
    return OctavoError(
        ErrorCode.RESOURCE_EXHAUSTED, f"{problem}. Unload an adapter, or start with a smaller kv_cache_size."
    )


def _target(model: Decoder, module: str) -> Target:
    if module not in model.targets:
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in model.targets}))
        raise OctavoError.invalid(
            f"the adapter changes {module}, but this model takes adapters only on its layers' {kinds}. "
            "Check that it was trained on this model; if so, merge it with PEFT's merge_and_unload."
        )
    return model.targets[module]


def adapt(model: Decoder, adapters: Sequence[Adapter], slots: Tensor) -> Decoder:
    """When it runs, `slots` has each row's place in `adapters`, or -1."""
    changes: defaultdict[int, list[list[LowRank]]] = defaultdict(lambda: [[] for _ in adapters])
    for slot, adapter in enumerate(adapters):
        for module, change in adapter.items():
            changes[id(model.targets[module].weight)][slot].append(change)
    return replace(model, backend=cast("Backend", _AdaptedOps(model.backend, dict(changes), slots)))


class _AdaptedOps:
    def __init__(self, backend: Backend, changes: Mapping[int, list[list[LowRank]]], slots: Tensor) -> None:
        self._backend = backend
        self._changes = changes
        self._slots = slots

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        out = self._backend.linear(x, weight)
        if changes := self._changes.get(id(weight)):
            self._backend.add_low_rank(x, self._slots[: len(x)], changes, out)
        return out

    def gated_mlp(self, x: Tensor, first: Weight, second: Weight, kind: Activation) -> Tensor:
        if id(first) in self._changes or id(second) in self._changes:
            return self.linear(self._backend.gated_act(self.linear(x, first), kind), second)
        return self._backend.gated_mlp(x, first, second, kind)
