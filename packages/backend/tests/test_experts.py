"""The mixture of experts against plain torch, and against itself in any batch."""

import pytest
import torch
from torch.testing import assert_close

from octavo_backend import Routing

ROUTINGS = [
    Routing(1),
    Routing(12),
    Routing(3, normalize=True),
    Routing(3, scale=4.0, groups=4, top_groups=2),
    Routing(4, normalize=True, scale=2.5, sigmoid=True, groups=3, top_groups=2, group_score=2),
]


def new_matrices(dtype, hidden, inner):
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    return [[(torch.randn(shape) / shape[1] ** 0.5).to(dtype) for shape in shapes] for _ in range(12)]


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("hidden", "inner"), [(37, 21), (160, 80)])
def test_right_and_exact(new_cpu, reference, dtype, routing, hidden, inner):
    matrices, x, logits = new_matrices(dtype, hidden, inner), torch.randn(50, hidden), torch.randn(50, 12)
    bias = torch.randn(12) / 4 if routing.sigmoid else None
    expected = reference.moe(
        x, logits, reference.prepare_experts(matrices, torch.float32), routing, bias, "silu"
    )
    one, three = new_cpu(1), new_cpu(3)
    whole = one.moe(x, logits, one.prepare_experts(matrices, dtype), routing, bias, "silu")
    assert_close(whole, expected, atol=4e-2 if dtype == torch.bfloat16 else 1e-5, rtol=0)

    experts, buffers = three.prepare_experts(matrices, dtype), (torch.zeros(50, hidden), torch.zeros(50, 12))
    replay = three.capture(lambda: three.moe(*buffers, experts, routing, bias, "silu"))
    for rows in (1, 50, 2, 17):
        picked = torch.randperm(50)
        buffers[0][:], buffers[1][:] = x[picked], logits[picked]
        assert torch.equal(replay(rows)[:rows], whole[picked[:rows]])


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_broken_row_spoils_no_other(cpu, routing):
    experts = cpu.prepare_experts(new_matrices(torch.float32, 16, 16), torch.float32)
    x, logits = torch.randn(9, 16), torch.randn(9, 12)
    clean = cpu.moe(x, logits, experts, routing, None, "silu")
    x[0], logits[0], logits[1, 3], logits[2] = torch.nan, torch.nan, torch.inf, -torch.inf
    assert torch.equal(cpu.moe(x, logits, experts, routing, None, "silu")[3:], clean[3:])


@pytest.mark.parametrize("routing", [Routing(0), Routing(13), Routing(1, groups=5), Routing(4, groups=4)])
def test_routing_that_does_not_fit_is_refused(cpu, routing):
    experts = cpu.prepare_experts(new_matrices(torch.float32, 16, 16), torch.float32)
    with pytest.raises(ValueError, match="12 experts"):
        cpu.moe(torch.ones(1, 16), torch.ones(1, 12), experts, routing, None, "silu")
