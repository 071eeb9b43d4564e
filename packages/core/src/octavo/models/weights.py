"""Reads a checkpoint's modules, and hands them to a backend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from octavo.models.checkpoint import Tensors
from octavo.models.quantized.quantizer import Matrix, Quantizer
from octavo.models.spec import NormSpec
from octavo_backend import Backend, Experts, Norm, Weight


class Target(NamedTuple):
    """Where a checkpoint's linear module went, for an adapter to find."""

    weight: Weight
    first: int
    outputs: int
    order: Tensor | None
    """Which of the module's rows each of those outputs is."""


@dataclass(frozen=True)
class Modules:
    tensors: Tensors
    backend: Backend
    dtype: torch.dtype
    prefix: str = ""
    transposed: bool = False
    quantizer: Quantizer = field(default_factory=Quantizer)
    targets: dict[str, Target] = field(default_factory=dict)
    own_experts: range | None = None
    """If ranks divide them."""

    def under(self, name: str, *, transposed: bool = False) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.", transposed=transposed)

    def read(self, name: str, *shape: int) -> Tensor:
        return self.tensors.read(self.prefix + name, *shape)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Quantized, if the checkpoint or the `quantize` setting has it so."""
        return self.narrow(name, self.tensors.matrix(self.prefix + name, outputs, inputs, self.transposed))

    def narrow(self, name: str, matrix: Matrix) -> Matrix:
        """Applies the `quantize` setting to a matrix of that module."""
        return self.quantizer.narrow(self.backend, self.prefix + name, matrix)

    def prepare(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        return self._fuse([matrix], bias)

    def experts(self, matrices: Iterable[Sequence[Matrix]]) -> Experts:
        def reported(expert: Sequence[Matrix]) -> Sequence[Matrix]:
            self.quantizer.report(self.backend, expert[:2])
            self.quantizer.report(self.backend, expert[2:])
            return expert

        return self.backend.prepare_experts(map(reported, matrices), self.dtype)

    def linear(
        self,
        names: Sequence[str],
        outputs: Sequence[int],
        inputs: int,
        biased: bool = False,
        order: Tensor | None = None,
    ) -> Weight:
        """One weight from a module for each of `outputs`, or from one module for them all.

        `order` says which stored row each output is. It keeps each module's rows together.
        """
        modules = list(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True))
        parts = [self.matrix(name, rows, inputs) for name, rows in modules]
        bias = torch.cat([self.read(f"{name}.bias", rows) for name, rows in modules]) if biased else None
        if order is not None:
            # Each on its own, as they may have other numbers of bits.
            own_rows = order.split([len(part) for part in parts])
            parts = [part[rows - rows.min()] for part, rows in zip(parts, own_rows, strict=True)]
            bias = None if bias is None else bias[order]
        weight, first = self._fuse(parts, bias), 0
        for name, rows in modules:
            own_order = None if order is None else order[first : first + rows] - first
            self.targets[self.prefix + name] = Target(weight, first, rows, own_order)
            first += rows
        return weight

    def norm(self, name: str, spec: NormSpec, *shape: int, order: Tensor | None = None) -> Norm:
        def read(part: str) -> Tensor:
            if "{}" in name:
                stored = torch.stack(
                    [self.read(f"{name.format(i)}.{part}", shape[1]) for i in range(shape[0])]
                )
            else:
                stored = self.read(f"{name}.{part}", *shape)
            return (stored if order is None else stored[..., order]).to(self.backend.device, torch.float32)

        weight = (
            read("weight") + spec.weight_offset if spec.weight else torch.ones(shape).to(self.backend.device)
        )
        return Norm(weight, spec.epsilon, read("bias") if spec.bias else None, spec.centered)

    def _fuse(self, parts: Sequence[Matrix], bias: Tensor | None) -> Weight:
        self.quantizer.report(self.backend, parts)
        return self.backend.prepare(parts, bias, self.dtype)
