"""Which blocks a sequence gets: found in the prefix cache, shared with a sibling, or new."""

from octavo.engine.batch import Batch
from octavo.engine.sequence import Sequence
from octavo_kv_cache import BlockPool


class BlockTables:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self.block_size = block_size

    def open(self, sequence: Sequence, sibling: Sequence, spare: int, batch: Batch) -> bool:
        """Gives blocks for all known tokens and sets `computed`, if `spare` blocks are then still free."""
        pool, size = self.pool, self.block_size
        sequence.name_blocks(size)
        if self._can_fork(sequence, sibling, batch.step):
            computed = sequence.unread
            shared = sibling.blocks[: self._blocks_for(computed)]
        else:
            shared = pool.match(sequence.hashes[: sequence.unread // size])
            computed = len(shared) * size
        total = self._blocks_for(min(sequence.length, sequence.last_needed))
        if total - computed // size + pool.cost(shared) + spare > pool.free:
            return False
        pool.share(shared)
        if computed % size:
            source, shared[-1] = shared[-1], pool.make_writable(shared[-1])
            batch.copies.append((source, shared[-1]))
        sequence.blocks = shared + pool.allocate(total - len(shared))
        sequence.computed = computed
        sequence.published = computed // size
        return True

    def cached_tokens(self, sequence: Sequence) -> int:
        """`open` would now set `computed` to at least this."""
        sequence.name_blocks(size := self.block_size)
        return len(self.pool.match(sequence.hashes[: sequence.unread // size])) * size

    def grow(self, sequence: Sequence, tokens: int, batch: Batch) -> bool:
        count = self._blocks_for(tokens) - len(sequence.blocks)
        if count > self.pool.free:
            return False
        blocks = self.pool.allocate(count)
        batch.new_blocks.append((sequence.row, len(sequence.blocks), blocks))
        sequence.blocks += blocks
        return True

    def publish(self, sequence: Sequence) -> None:
        """Names the full blocks as soon as their step is scheduled.

        A step writes all its KV before it reads any, so a later span of the same step can share them.
        """
        full = min(sequence.computed, len(sequence.tokens)) // self.block_size
        sequence.name_blocks(self.block_size)
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], sequence.hashes[index])
        sequence.published = full

    def close(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.published = 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    @staticmethod
    def _can_fork(sequence: Sequence, sibling: Sequence, step: int) -> bool:
        # Copies happen before a step runs, so an earlier step must have written the sibling's prompt.
        prompt_is_written = sibling.computed >= sibling.prompt_length and sibling.prompt_step < step
        return prompt_is_written and sequence.length == sequence.prompt_length
