"""The prefill/decode split, on quantized weights."""

import pytest
from test_engine_hand_over import LONG, lend, pair
from transfer_tools import engine, run


@pytest.mark.parametrize(
    ("lends", "pulls", "cached"),
    [("int8", "int8", 192), ("int4", "int4", 192), ("int8", "int4", 0), (None, "int8", 0)],
)
def test_only_the_same_quantization_is_taken(tiny_llama, caplog, lends, pulls, cached):
    with engine(tiny_llama, quantize=pulls) as single:
        expected = run(single, LONG)[0]
    with pair(tiny_llama, {"quantize": lends}, {"quantize": pulls}) as (prefill, decode):
        keys, hand_over = lend(prefill, LONG)
        assert run(decode, LONG, hand_over=hand_over) == (expected, cached)
        prefill.abort(keys)
    assert ("numerics_id" in caplog.text) == (not cached)
