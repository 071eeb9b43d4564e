"""The cpu backend's ops against torch's own, over awkward shapes."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from octavo_backend import LowRank, Norm
from octavo_backend.cpu import CpuBackend, library
from octavo_protocol import OctavoError

ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu"]


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 33), (64, 64), (200, 7), (50, 2701)])
def test_linear(cpu, dtype, outputs, inputs):
    matrix, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    x = torch.randn(53, inputs).bfloat16().float()  # So that no instruction set rounds it.
    weight = cpu.prepare_weight(matrix.split(11), bias, dtype)
    expected = functional.linear(x.double(), matrix.double(), bias.double()).float()
    whole = cpu.linear(x, weight)
    assert_close(whole, expected, atol=1e-5 * inputs**0.5 * 4, rtol=1e-5)
    for rows in (1, 2, 3, 4, 5, 6, 7, 13):
        assert torch.equal(cpu.linear(x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize(("outputs", "inputs"), [(5, 7), (80, 33)])
def test_linear_by_head_has_the_bits_of_linear(cpu, dtype, outputs, inputs):
    weights = [cpu.prepare_weight([matrix], None, dtype) for matrix in torch.randn(3, outputs, inputs)]
    x = torch.randn(11, 3, inputs + 2)[..., 2:]
    apart = [cpu.linear(x[:, head], weight) for head, weight in enumerate(weights)]
    got = cpu.linear_by_head(x, weights)
    assert torch.equal(got, torch.stack(apart, 1))
    assert torch.equal(cpu.concat([x, got]), torch.cat([x, got], 2))


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_packing_rounds_as_torch_does_and_embed_reads_it_back(cpu, dtype, source):
    matrix = (torch.randn(37, 21) * 10.0 ** torch.randint(-9, 6, (37, 21))).to(source).T
    ids = torch.randperm(21).int()
    got = cpu.embed(ids, cpu.prepare_weight([matrix], None, dtype))
    assert torch.equal(got, matrix.float().to(dtype).float()[ids])


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(cpu, reference, kind):
    x = torch.cat([torch.randn(5, 70) * 4, torch.tensor([[-1e4, 1e4, 0, 200, -200] * 14])])
    assert_close(cpu.act(x, kind), reference.act(x, kind), atol=2e-6, rtol=1e-5)
    assert_close(cpu.gated_act(x, kind), reference.gated_act(x, kind), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("hidden", "inner"), [(24, 16), (40, 80), (1301, 48), (24, 20)])
def test_the_fused_mlp_has_the_bits_of_its_parts(cpu, dtype, hidden, inner):
    first = cpu.prepare_weight([torch.randn(2 * inner, hidden) / hidden**0.5], torch.randn(2 * inner), dtype)
    second = cpu.prepare_weight([torch.randn(hidden, inner)], None, dtype)
    x = torch.randn(15, hidden)
    parts = cpu.linear(cpu.gated_act(cpu.linear(x, first), "silu"), second)
    assert torch.equal(cpu.gated_mlp(x, first, second, "silu"), parts)


@pytest.mark.parametrize("width", [3, 16, 100])
def test_norms(cpu, width):
    x, residual, weight, bias = torch.randn(9, width) + 3, torch.randn(9, width), *torch.randn(2, width)
    total = x + residual
    got = cpu.add_norm(x, residual, Norm(weight, 1e-5, bias, centered=True))
    assert_close(got, functional.layer_norm(total, [width], weight, bias, 1e-5), atol=1e-5, rtol=1e-5)
    assert torch.equal(residual, total)
    heads = torch.randn(9, 5, width)[:, 1:4]
    assert_close(cpu.norm(heads, Norm(weight, 1e-6)), functional.rms_norm(heads, [width], weight, 1e-6))


def test_a_norm_with_weights_for_each_head(cpu, reference):
    x, (weight, bias) = torch.randn(9, 5, 20)[:, 1:4], torch.randn(2, 3, 20)
    for backend in (cpu, reference):
        got = backend.norm(x, Norm(weight, 1e-5, bias, centered=True))
        assert_close(got, functional.layer_norm(x, [20]) * weight + bias)


@pytest.mark.parametrize(("op", "constant"), [("scale", 0.3), ("clamp", 2.0), ("soft_cap", 30.0)])
def test_ops_in_place(cpu, reference, op, constant):
    x = torch.randn(7, 4, 37) * 10
    x[0, 1, :5] = torch.tensor([1e30, -1e30, 0, torch.nan, torch.inf])
    expected = x.clone()
    getattr(reference, op)(expected[:, 1:3], constant)
    getattr(cpu, op)(x[:, 1:3], constant)
    assert_close(x, expected, equal_nan=True)


def test_add(cpu):
    x, total, gate = torch.randn(7, 37), torch.randn(7, 37), torch.randn(7, 1) * 5
    expected = total + x
    cpu.add(x, total)
    assert torch.equal(total, expected)
    cpu.add(x, total, gate)
    assert_close(total, expected + x * gate.sigmoid())


@pytest.mark.parametrize(("size", "rotated"), [(8, 8), (64, 64), (80, 20)])
def test_rope_is_a_complex_rotation(cpu, reference, size, rotated):
    angles, positions = torch.rand(50, rotated // 2) * 6, torch.randint(50, (7,)).int()
    x = torch.randn(7, 3, size)
    turned = torch.complex(*x[..., :rotated].chunk(2, -1)) * torch.exp(1j * angles[positions, None])
    for backend in (cpu, reference):
        got = x.clone()
        backend.rope(got, positions, torch.cat([angles.cos(), angles.sin()], 1))
        assert_close(got, torch.cat([turned.real, turned.imag, x[..., rotated:]], -1))


def test_a_replay_equals_the_ops_on_any_number_of_threads(new_cpu, dtype):
    matrices, inputs = torch.randn(3, 96, 96) / 10, torch.randn(40, 96)
    results = []
    for threads in (1, 2, 7):
        cpu = new_cpu(threads)
        weights = [cpu.prepare_weight([matrix], None, dtype) for matrix in matrices]
        buffer = torch.zeros(40, 96)

        def step(cpu=cpu, weights=weights, x=buffer):
            for weight in weights:
                x = cpu.act(cpu.linear(x, weight), "gelu")
            return x

        replay = cpu.capture(step)
        buffer.copy_(inputs)
        results.append(step().clone())
        for rows in (1, 17, 40):
            assert torch.equal(replay(rows)[:rows], results[0][:rows])


@pytest.mark.parametrize("op", [lambda x: x + 1, lambda x: x.add_(1), lambda x: x[torch.tensor([0])]])
def test_a_capture_refuses_what_a_replay_would_skip(op):
    x = torch.zeros(4, 4)
    with pytest.raises(RuntimeError, match="Use the backend's ops"):
        CpuBackend(1).capture(lambda: op(x))


def test_an_instruction_set_that_is_not_here_is_refused(monkeypatch):
    monkeypatch.setenv(library.VARIABLE, "mmx")
    with pytest.raises(OctavoError, match="generic"):
        CpuBackend()


@pytest.mark.parametrize("rank", [1, 8, 33])
def test_each_row_adds_its_own_adapter(cpu, reference, dtype, rank):
    matrices = [torch.randn(shape) / 4 for shape in [(rank, 601), (70, rank), (rank, 601), (21, rank)] * 2]
    x, slots = torch.randn(60, 601), torch.tensor([0] * 30 + [2, -1, 1, 0, 2, 2] * 5, dtype=torch.int32)

    def run(backend, rows, dtype):
        w = backend.prepare_adapter(matrices, dtype)
        adapters = [[LowRank(*w[0:2], 0), LowRank(*w[2:4], 79)], [], [LowRank(*w[4:6], 5)]]
        out = torch.ones(len(x[rows]), 100)
        backend.add_low_rank(x[rows], slots[rows], adapters, out)
        return out

    whole, expected = run(cpu, slice(None), dtype), run(reference, slice(None), torch.float32)
    assert (whole - expected).norm() / expected.norm() < (1e-6 if dtype == torch.float32 else 1e-2)
    assert torch.equal(whole == 1, expected == 1)
    for rows in (slice(29, 30), slice(23, 35), slice(58, 60)):
        assert torch.equal(run(cpu, rows, dtype), whole[rows])
