"""Chained block names: equal names mean equal KV, in any process."""

import struct
from collections.abc import Mapping, Sequence
from hashlib import sha256

BlockHash = bytes


def root_hash(*parts: str | None) -> BlockHash:
    """The parent of a first block. `parts` are all that changes KV besides the tokens."""
    digest = sha256(b"octavo-block-1")
    for part in parts:
        data = b"" if part is None else part.encode("utf-8", "surrogatepass")
        digest.update(struct.pack("<q", -1 if part is None else len(data)) + data)
    return digest.digest()


def extend_hashes(
    hashes: list[BlockHash],
    root: BlockHash,
    tokens: Sequence[int],
    block_size: int,
    marks: Mapping[int, bytes] | None = None,
) -> None:
    """Append the names of the full blocks of `tokens` that `hashes` lacks.

    `marks` are, by position, what else changes KV from there on, such as the digest of an image.
    """
    layout = f"<{block_size}i"
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        parent = hashes[-1] if hashes else root
        digest = sha256(parent + struct.pack(layout, *tokens[start : start + block_size]))
        for at in range(start, start + block_size) if marks else ():
            if marks and at in marks:
                digest.update(struct.pack("<qq", at, len(marks[at])) + marks[at])
        hashes.append(digest.digest())
