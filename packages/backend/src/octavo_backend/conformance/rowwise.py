"""What is asked of every op whose rows are tokens that know nothing of each other."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo_backend.conformance.check import TIMED_TOKENS, Check
from octavo_backend.conformance.rig import Rig

ROWS = 70
SOME_ROWS = (1, 2, 9, 13, 16, 33)

Op = tuple[Callable[..., Tensor | None], Sequence[Tensor]]
"""A function, and its arguments, which have a row for each token. It may work in place."""


def rowwise(
    name: str,
    build: Callable[..., Op],
    cases: Sequence[tuple[Any, ...]],
    timed: tuple[Any, ...] | None,
    optional: bool = False,
) -> Check:
    """`build` is called with a rig, a number of rows and a case."""
    return Check(
        name, partial(_test, build), cases, optional, partial(_workload, build, timed) if timed else None
    )


def _test(build: Callable[..., Op], rig: Rig, *case: Any) -> None:
    function, inputs = build(rig, ROWS, *case)
    # The arguments are compared too: that shows work in place, wanted or not.
    names = ["the result", *(f"argument {index + 1} afterwards" for index in range(len(inputs)))]
    whole = _outputs(function, inputs)
    for name, got, expected in zip(names, whole, _outputs(*build(rig.oracle(), ROWS, *case)), strict=True):
        rig.expect_close(got, expected, name)

    def expect_rows(outputs: Sequence[Tensor], rows: Tensor, how: str) -> None:
        for name, got, expected in zip(names, outputs, whole, strict=True):
            rig.expect_same(got[: len(rows)], expected[rows], f"{name} {how}, against the same among {ROWS}")

    buffers = [x.clone() for x in inputs]
    replay = rig.replayed(partial(_result, function), *buffers)
    for count in SOME_ROWS:
        order = rig.order(ROWS)
        rows = order[:count]
        expect_rows(_outputs(function, [x[rows] for x in inputs]), rows, f"of {count} rows")
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer.copy_(x[order])
            if x.is_floating_point():
                buffer[count:] = torch.nan
        expect_rows([replay(count), *buffers], rows, f"of {count} rows in a replay")

    spoiled = [x.clone() for x in inputs]
    for x in spoiled:
        if x.is_floating_point():
            x[-1], x[-2] = torch.nan, torch.inf
    expect_rows(_outputs(function, spoiled), torch.arange(ROWS - 2), "beside rows that are not finite")


def _result(function: Callable[..., Tensor | None], *inputs: Tensor) -> Tensor:
    result = function(*inputs)
    return inputs[0] if result is None else result


def _outputs(function: Callable[..., Tensor | None], inputs: Sequence[Tensor]) -> list[Tensor]:
    copies = [x.clone() for x in inputs]
    return [_result(function, *copies).clone(), *copies]


def _workload(build: Callable[..., Op], case: tuple[Any, ...], rig: Rig) -> Callable[[], Tensor]:
    function, inputs = build(rig, TIMED_TOKENS, *case)
    return partial(rig.replayed(partial(_result, function), *inputs), TIMED_TOKENS)
