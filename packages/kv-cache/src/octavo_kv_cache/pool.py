"""Who holds which block, and which blocks can be found again by name."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from octavo_kv_cache.hashing import BlockHash
from octavo_kv_cache.tier import Tier
from octavo_protocol import ErrorCode, KVLayout, OctavoError

NULL_BLOCK = 0
"""Never handed out, so that a batch's padding has somewhere to write."""


class AuditError(AssertionError):
    """The pool's books do not add up."""


class BlockPool:
    """Blocks 1 to `capacity`. Each is held (counted), cached (named, held by nobody) or blank.

    Blank blocks go out last-freed first, then by rising id, so that memory is touched only as needed.
    Cached blocks are evicted only when no blank one is left, least recently used first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders = [0] * (capacity + 1)
        self._blank = list(range(capacity, NULL_BLOCK, -1))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._by_name: dict[BlockHash, int] = {}
        self._names: dict[int, BlockHash] = {}
        self.on_publish: Callable[[BlockHash], object] = lambda name: None
        """Told of each name that a block takes."""

    @classmethod
    def own_tiers(cls, layout: KVLayout) -> list[Tier]:
        """For a plugin to override: tiers that an engine puts below those of host memory and disk."""
        return []

    @property
    def free(self) -> int:
        """How many blocks `allocate` can give, by eviction if need be."""
        return len(self._blank) + len(self._cached)

    @property
    def used(self) -> int:
        return self.capacity - self.free

    @property
    def cached(self) -> int:
        return len(self._cached)

    def allocate(self, count: int) -> list[int]:
        if count > self.free:
            raise OctavoError(
                ErrorCode.RESOURCE_EXHAUSTED,
                f"{count} KV blocks are needed and {self.free} are free. Release some first.",
            )
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def match(self, hashes: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest known prefix. They can be evicted until they are shared."""
        blocks = []
        for name in hashes:
            if (block := self._by_name.get(name)) is None:
                break
            blocks.append(block)
        return blocks

    def cost(self, blocks: Iterable[int]) -> int:
        """By how much sharing these blocks would lower `free`."""
        return sum(not self._holders[block] for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are held or cached."""
        for block in blocks:
            if not self._holders[block]:
                del self._cached[block]
            self._holders[block] += 1

    def make_writable(self, block: int) -> int:
        """Copy on write. If another block comes back, the caller holds that instead and must copy into it."""
        if self._holders[block] == 1 and block not in self._names:
            return block
        (private,) = self.allocate(1)
        self.release([block])
        return private

    def publish(self, block: int, name: BlockHash) -> None:
        """Let `match` find a held, full block. The first block to take a name keeps it."""
        if name not in self._by_name and block not in self._names:
            self._by_name[name] = block
            self._names[block] = name
            self.on_publish(name)

    def release(self, blocks: Sequence[int]) -> None:
        """Drop one holder from each block of a table."""
        # Backwards, so that a prefix outlives the blocks that cannot be found without it.
        for block in reversed(blocks):
            if not self._holders[block]:
                raise AuditError(f"block {block} was released but is not held")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._names:
                self._cached[block] = None
            else:
                self._blank.append(block)

    def forget(self) -> None:
        """Drop every name. Held blocks stay with their holders."""
        self._blank.extend(self._cached)
        self._cached.clear()
        self._by_name.clear()
        self._names.clear()

    def audit(self, tables: Iterable[Iterable[int]] = ()) -> None:
        """Check the books against every table that holds blocks."""
        held = Counter(block for table in tables for block in table)
        for block, holders in enumerate(self._holders):
            if holders != held[block]:
                raise AuditError(f"block {block} counts {holders} holders and is in {held[block]} tables")
        if sorted([*held, *self._blank, *self._cached]) != list(range(1, self.capacity + 1)):
            raise AuditError("a block is lost, or in more than one of held, cached and blank")
        if self._by_name != {name: block for block, name in self._names.items()}:
            raise AuditError("names and blocks do not map one to one")
        if self._cached.keys() != self._names.keys() - held.keys():
            raise AuditError("the cached blocks are not the named blocks that nobody holds")

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._by_name[self._names.pop(block)]
        return block
