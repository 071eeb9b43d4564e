"""An 8-bit KV cache and integer weights, through the tiers and the split."""

import pytest
from test_engine_hand_over import LONG, lend, pair
from transfer_tools import engine, prompt, run

from octavo import LLM
from octavo_backend.cpu import CpuBackend
from octavo_protocol import OctavoError


@pytest.mark.parametrize(("kv", "weights", "token_bytes"), [("int8", "int4", 96), ("fp8", "int8", 64)])
def test_no_bit_changes(tiny_llama, tmp_path, kv, weights, token_bytes):
    settings = {"kv_cache_dtype": kv, "quantize": weights}
    with engine(tiny_llama, 6, host_cache_size="1MiB", disk_cache=tmp_path, **settings) as single:
        assert single.info.kv_layout.token_bytes == token_bytes
        expected, _ = run(single, LONG)
        run(single, prompt(1, 240))
        assert run(single, LONG) == (expected, 192)
        assert single.stats.kv_tier_blocks_read
    with engine(tiny_llama, disk_cache=tmp_path, **settings) as restarted:
        assert run(restarted, LONG) == (expected, 192)
    with engine(tiny_llama, disk_cache=tmp_path, quantize=weights) as wide:
        bits, cached = run(wide, LONG)
        assert cached == 0
        assert bits != expected
    with pair(tiny_llama, **settings) as (prefill, decode):
        assert run(decode, LONG, hand_over=lend(prefill, LONG)[1]) == (expected, 192)


def test_a_cache_that_the_backend_lacks_is_refused_by_name(tiny_llama, monkeypatch):
    monkeypatch.setattr(CpuBackend, "kv_cache_dtypes", ("fp8",))
    with pytest.raises(OctavoError, match=r"int8, which the cpu backend does not have\. Use fp8 or auto"):
        LLM(str(tiny_llama), kv_cache_dtype="int8")
