import numpy as np
import pytest
import torch

COUNTS = [1, 300, 17, 2, 256, 531, 33]


def attend(backend, dtype, counts, heads, window):
    attention = backend.packed_attention(sum(counts), dtype)
    attention.plan(np.array(counts, np.int32))
    return attention.attend(*heads.split([4, 2, 2], 1), 0.3, window).clone()


@pytest.mark.parametrize(("size", "window"), [(32, None), (7, None), (88, 20), (32, 290)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.06)])
def test_packed_attention_is_right_and_exact(cpu, reference, dtype, tolerance, size, window):
    heads = torch.randn(sum(COUNTS), 8, size)
    together = attend(cpu, dtype, COUNTS, heads, window)
    assert (together - attend(reference, dtype, COUNTS, heads, window)).abs().max() < tolerance
    alone = [attend(cpu, dtype, [len(one)], one, window) for one in heads.split(COUNTS)]
    assert torch.equal(together, torch.cat(alone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sequence_of_nan_spoils_no_other(new_cpu, dtype):
    cpu, heads = new_cpu(1), torch.randn(45, 8, 24)
    heads[:40] = torch.nan
    assert torch.equal(
        attend(cpu, dtype, [40, 5], heads, None)[40:], attend(cpu, dtype, [5], heads[40:], None)
    )


def test_a_captured_step_follows_each_new_plan(cpu):
    heads, attention = torch.randn(60, 8, 16), cpu.packed_attention(60, torch.float32)
    step = cpu.capture(lambda: attention.attend(*heads.split([4, 2, 2], 1), 0.3))
    for counts in ([60], [1] * 60, [9, 20]):
        attention.plan(np.array(counts, np.int32))
        rows = sum(counts)
        assert torch.equal(step(rows)[:rows], attend(cpu, torch.float32, counts, heads[:rows], None))
