"""The shape of KV blocks outside a backend."""

from typing import Literal

from pydantic import PositiveInt

from octavo_protocol.record import record

_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@record
class KVLayout:
    """A block in canonical form is a C-ordered, little-endian array of `block_shape`."""

    layers: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    block_size: PositiveInt
    dtype: Literal["bfloat16", "float16", "float32"]

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        """Layers, keys then values, tokens, heads, head size."""
        return self.layers, 2, self.block_size, self.kv_heads, self.head_size

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * _ITEM_BYTES[self.dtype]

    @property
    def block_bytes(self) -> int:
        return self.token_bytes * self.block_size
