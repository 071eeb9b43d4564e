"""Chained block names: equal names mean equal KV, in any process."""

import struct
from collections.abc import Sequence
from hashlib import sha256

BlockHash = bytes


def root_hash(*parts: str | None) -> BlockHash:
    """The parent of a first block. `parts` are all that changes KV besides the tokens."""
    digest = sha256(b"octavo-block-1")
    for part in parts:
        data = b"" if part is None else part.encode("utf-8", "surrogatepass")
        digest.update(struct.pack("<q", -1 if part is None else len(data)) + data)
    return digest.digest()


def extend_hashes(hashes: list[BlockHash], root: BlockHash, tokens: Sequence[int], block_size: int) -> None:
    """Append the names of the full blocks of `tokens` that `hashes` lacks."""
    layout = f"<{block_size}i"
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        parent = hashes[-1] if hashes else root
        hashes.append(sha256(parent + struct.pack(layout, *tokens[start : start + block_size])).digest())
