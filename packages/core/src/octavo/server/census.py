"""Counts a JSON text's values without parsing it. The parser holds the GIL while it builds them."""

import re

from octavo.server.errors import Refusal

BYTES_A_VALUE = 8
"""A body may have one value for so many bytes of the limit on its size."""

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_values(data: bytes | bytearray, max_body_size: int) -> None:
    limit = max_body_size // BYTES_A_VALUE
    values = _marks(data, 0, len(data))
    for string in _STRING.finditer(data):
        if values <= limit:
            break
        values -= _marks(data, *string.span())
    if values > limit:
        raise Refusal(
            413,
            "request_too_large",
            f"the body has over {limit} values. Send less, or raise --max-body-size.",
        )


def _marks(data: bytes | bytearray, start: int, end: int) -> int:
    """One of these comes before each value."""
    return data.count(b",", start, end) + data.count(b"[", start, end) + data.count(b"{", start, end)
