"""The bookkeeping of a paged KV cache. The tensors belong to a backend."""

from octavo_kv_cache.hashing import BlockHash, extend_hashes, root_hash
from octavo_kv_cache.pool import NULL_BLOCK, AuditError, BlockPool

__all__ = ["NULL_BLOCK", "AuditError", "BlockHash", "BlockPool", "extend_hashes", "root_hash"]
