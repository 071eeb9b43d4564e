import hashlib
import struct

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from octavo_kv_cache import NULL_BLOCK, BlockPool, extend_hashes, root_hash
from octavo_kv_cache.pool import AuditError
from octavo_protocol import ErrorCode, OctavoError


def names(tokens, root=b"root", block_size=2):
    hashes = []
    extend_hashes(hashes, root, tokens, block_size)
    return hashes


def cache(pool, tokens):
    hashes = names(tokens)
    blocks = pool.allocate(len(hashes))
    for block, name in zip(blocks, hashes, strict=True):
        pool.publish(block, name)
    pool.release(blocks)
    return blocks


def test_a_name_is_the_sha256_of_its_parent_and_tokens():
    first = hashlib.sha256(b"root" + struct.pack("<2i", 1, 2)).digest()
    assert names([1, 2, 3, 4, 5]) == [first, hashlib.sha256(first + struct.pack("<2i", 3, 4)).digest()]


def test_roots_differ_whenever_their_parts_do():
    parts = [("a", "b"), ("ab", ""), ("ab", None), ("ab",), ("", "ab"), ("\ud800",)]
    assert len({root_hash(*one) for one in parts}) == len(parts)


def test_the_longest_prefix_is_found():
    pool = BlockPool(8)
    blocks = cache(pool, [1, 2, 3, 4, 5, 6])
    assert pool.match(names([1, 2, 3, 4, 9, 9])) == blocks[:2]
    assert pool.match(names([9, 9, 3, 4])) == []
    assert (pool.used, pool.cached) == (0, 3)


def test_eviction_takes_the_least_recently_used_and_a_tail_before_its_prefix():
    pool = BlockPool(4)
    first, second = cache(pool, [1, 2, 3, 4]), cache(pool, [5, 6, 7, 8])
    pool.share(first)
    pool.release(first)
    assert pool.allocate(3) == [second[1], second[0], first[1]]
    assert pool.match(names([1, 2, 3, 4])) == first[:1]


def test_memory_is_reused_before_more_is_touched():
    pool = BlockPool(1000)
    for _ in range(10):
        blocks = pool.allocate(3)
        assert blocks == [1, 2, 3]
        pool.release(blocks)


def test_only_a_shared_block_is_copied_on_write():
    pool = BlockPool(4)
    (block,) = pool.allocate(1)
    assert pool.make_writable(block) == block
    pool.share([block])
    private = pool.make_writable(block)
    assert private != block
    pool.audit([[block], [private]])


def test_exhaustion_takes_nothing():
    pool = BlockPool(2)
    with pytest.raises(OctavoError) as caught:
        pool.allocate(3)
    assert caught.value.code == ErrorCode.RESOURCE_EXHAUSTED
    assert pool.free == 2


def test_the_audit_finds_a_leak_and_a_release_too_many():
    pool = BlockPool(2)
    blocks = pool.allocate(1)
    with pytest.raises(AuditError, match="1 holders and is in 0 tables"):
        pool.audit([])
    pool.release(blocks)
    with pytest.raises(AuditError, match="not held"):
        pool.release(blocks)


class PoolMachine(RuleBasedStateMachine):
    """Blocks remember what was written to them; a table must always read back its own prefixes."""

    def __init__(self):
        super().__init__()
        self.pool, self.tables, self.contents = BlockPool(10), [], {}

    @rule(tokens=st.lists(st.integers(0, 1), min_size=2, max_size=10))
    def open(self, tokens):
        hashes = names(tokens)
        blocks = self.pool.match(hashes)
        if len(hashes) - len(blocks) + self.pool.cost(blocks) > self.pool.free:
            return
        self.pool.share(blocks)
        for index in range(len(blocks), len(hashes)):
            blocks += self.pool.allocate(1)
            self.contents[blocks[-1]] = tokens[: 2 * index + 2]
            self.pool.publish(blocks[-1], hashes[index])
        self.tables.append((tokens, blocks))

    @precondition(lambda self: self.tables)
    @rule(index=st.integers(0))
    def close(self, index):
        self.pool.release(self.tables.pop(index % len(self.tables))[1])

    @rule()
    def forget(self):
        self.pool.forget()

    @invariant()
    def tables_hold_their_own_tokens(self):
        self.pool.audit(blocks for _, blocks in self.tables)
        for tokens, blocks in self.tables:
            assert NULL_BLOCK not in blocks
            assert [self.contents[block] for block in blocks] == [
                tokens[: 2 * i + 2] for i in range(len(blocks))
            ]


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(max_examples=50, deadline=None, derandomize=True)
