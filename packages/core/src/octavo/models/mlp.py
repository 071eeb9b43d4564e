"""A layer's MLP or its experts, and how they are loaded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo.models.quantized.quantizer import Matrix
from octavo.models.spec import DecoderSpec, ExpertsSpec
from octavo.models.weights import Modules
from octavo_backend import Activation, Backend, Experts, Routing, Weight


@dataclass(frozen=True, kw_only=True)
class Mlp:
    first: Weight
    second: Weight
    activation: Activation
    gated: bool

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        if self.gated:
            return ops.gated_mlp(x, self.first, self.second, self.activation)
        return ops.linear(ops.act(ops.linear(x, self.first), self.activation), self.second)


@dataclass(frozen=True, kw_only=True)
class Mixture:
    router: Weight
    router_bias: Tensor | None
    routing: Routing
    experts: Experts
    activation: Activation
    shared: Mlp | None
    shared_gate: Weight | None

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        logits = ops.linear(x, self.router)
        out = ops.moe(x, logits, self.experts, self.routing, self.router_bias, self.activation)
        if self.shared:
            gate = ops.linear(x, self.shared_gate) if self.shared_gate else None
            ops.add(self.shared(ops, x), out, gate)
        return out


def load_mlp(spec: DecoderSpec, modules: Modules, index: int) -> Mlp | Mixture:
    if experts := spec.layers[index].experts:
        return _mixture(spec, modules, experts)
    return _mlp(spec, modules, spec.names.mlp_in, spec.names.mlp_out, spec.mlp_size)


def _mlp(spec: DecoderSpec, modules: Modules, first: tuple[str, ...], second: str, size: int) -> Mlp:
    return Mlp(
        first=modules.linear(first, [size] * (2 if spec.gated_mlp else 1), spec.hidden_size, spec.mlp_bias),
        second=modules.linear([second], [spec.hidden_size], size, spec.mlp_bias),
        activation=spec.activation,
        gated=spec.gated_mlp,
    )


def _mixture(spec: DecoderSpec, modules: Modules, experts: ExpertsSpec) -> Mixture:
    hidden, shared, bias = spec.hidden_size, None, None
    if experts.shared_size:
        gate, up, down = experts.matrices
        shared = _mlp(spec, modules.under(experts.shared), (gate, up), down, experts.shared_size)
    if experts.router_bias:
        bias = modules.read(experts.router_bias, experts.count).to(modules.backend.device, torch.float32)
    # Routers are small, and a rounded score can choose another expert.
    wide = replace(modules, dtype=torch.float32)
    own = modules.own_experts or range(experts.count)
    return Mixture(
        router=wide.prepare(wide.read(f"{experts.router}.weight", experts.count, hidden)),
        router_bias=bias,
        routing=experts.routing,
        experts=replace(modules.experts(_matrices(modules, experts, own, hidden)), first=own.start),
        activation=spec.activation,
        shared=shared,
        shared_gate=wide.prepare(wide.read(f"{experts.shared_gate}.weight", 1, hidden))
        if experts.shared_gate
        else None,
    )


def _matrices(modules: Modules, experts: ExpertsSpec, own: range, hidden: int) -> Iterable[Sequence[Matrix]]:
    size = experts.size
    if experts.stacked:
        stacks = [modules.read(name, len(own) * size, hidden).split(size) for name in experts.matrices]
        plain = ((gate, up, down.T) for gate, up, down in zip(*stacks, strict=True))
        return (list(map(modules.narrow, experts.matrices, expert)) for expert in plain)
    gate, up, down = experts.matrices
    each = (modules.under(experts.expert.format(index)) for index in own)
    return (
        (one.matrix(gate, size, hidden), one.matrix(up, size, hidden), one.matrix(down, hidden, size))
        for one in each
    )
