"""The 8-bit KV caches against attention written out on what they hold, and against each other."""

import itertools

import pytest
import torch
from test_attention import attend, new_cache, new_qkv, written_out
from torch.testing import assert_close

from octavo_backend import AttentionOptions, Backend


@pytest.fixture(params=["int8", "float8_e4m3fn"])
def narrow(request):
    return getattr(torch, request.param)


def rounded(x, narrow):
    if narrow != torch.int8:
        return x.clamp(-448, 448).to(narrow).float()
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


@pytest.mark.parametrize(("shape", "window"), [((3, 1, 64), None), ((4, 2, 6), 70), ((2, 1, 80), 5)])
def test_right_and_exact(cpu, reference, narrow, shape, window):
    options = AttentionOptions(shape[2] ** -0.5, window)
    q, k, v = qkv = new_qkv(300, torch.bfloat16, *shape)
    expected = written_out(q, rounded(k, narrow), rounded(v, narrow), options)
    assert_close(attend(new_cache(reference, narrow, *shape), options, (0, qkv, 0, 300))[0], expected)
    cache = new_cache(cpu, narrow, *shape)
    (whole,) = attend(cache, options, (0, qkv, 0, 300))
    assert_close(whole, expected, atol=3e-2, rtol=0)
    for step, (start, end) in enumerate(itertools.pairwise([0, 1, 15, 17, 255, 256, 257, 299, 300])):
        _, chunk = attend(cache, options, (2, qkv, step, step + 1), (1, qkv, start, end))
        assert torch.equal(chunk, whole[start:end]), (start, end)


@pytest.mark.parametrize("size", [6, 64])
def test_both_backends_export_the_same_bytes_and_take_them_back(cpu, reference, narrow, size):
    shape, options = (4, 2, size), AttentionOptions(0.2)
    qkv = [x * 10.0 ** torch.randint(-4, 4, (33, 1, 1)) for x in new_qkv(33, torch.float32, *shape)]
    qkv[1][3] = 0
    ours, theirs = caches = [new_cache(backend, narrow, *shape) for backend in (cpu, reference)]
    whole, _ = (attend(cache, options, (0, qkv, 0, 33))[0] for cache in caches)
    exported, expected = (cache.export_blocks(cache.tables[0, :2].tolist()) for cache in caches)
    assert exported.shape == (2, *ours.layout.block_shape)
    assert exported.nbytes == 2 * ours.layout.block_bytes
    assert torch.equal(exported.view(torch.uint8)[:, 1], expected.view(torch.uint8)[:, 1])

    ours.import_blocks(ours.tables[1, :2].tolist(), theirs.export_blocks(theirs.tables[0, :2].tolist()))
    ours.copy(list(zip(ours.tables[1, :2], ours.tables[2, :2], strict=True)))
    for row in (1, 2):
        assert torch.equal(attend(ours, options, (row, qkv, 32, 33))[0], whole[32:])


def test_every_float8_widens_exactly(cpu):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    qkv = torch.zeros(1, 1, 256), torch.zeros(1, 1, 256), codes.view(1, 1, 256)
    cache = new_cache(cpu, torch.float8_e4m3fn, 1, 1, 256)
    assert torch.equal(attend(cache, AttentionOptions(1), (0, qkv, 0, 1))[0], qkv[2])


def test_a_blocks_last_contents_cannot_spoil_its_next_owner(cpu, narrow):
    shape, options = (2, 1, 16), AttentionOptions(0.25)
    qkv, cache = new_qkv(5, torch.float32, *shape), new_cache(cpu, narrow, *shape)
    (clean,) = attend(cache, options, (0, qkv, 0, 5))
    for poison in (torch.nan, torch.inf):
        attend(cache, options, (0, [x * poison for x in new_qkv(16, torch.float32, *shape)], 0, 16))
        assert torch.equal(attend(cache, options, (0, qkv, 0, 5))[0], clean)
    for byte in (0x7F, 0x80, 0xFF):
        garbage = torch.full((1, *cache.layout.block_shape), byte, dtype=torch.uint8)
        cache.import_blocks(cache.tables[0, :1].tolist(), garbage.view(narrow))
        assert torch.equal(attend(cache, options, (0, qkv, 0, 5))[0], clean)


def test_a_plugin_with_a_cache_of_its_own_has_no_8_bit_one_unless_it_says_so():
    assert type("Plugin", (Backend,), {}).kv_cache_dtypes == ("int8", "fp8")
    assert type("Plugin", (Backend,), {"allocate": print}).kv_cache_dtypes == ()
