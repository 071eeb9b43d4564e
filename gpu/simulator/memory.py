"""The card's memory: a count of the bytes in use. Unlike torch's allocator, it has no fragments."""

import threading
import weakref

import torch

from simulator.state import state

_lock = threading.RLock()


class Pool:
    """What graphs allocate while they are captured. It keeps its most until they and its tensors are gone."""

    def __init__(self):
        self.used = self.most = 0
        _pools.add(self)


class Usage:
    loose = 0
    """Outside the pools."""
    peak = 0

    @property
    def reserved(self):
        return self.loose + sum(pool.most for pool in list(_pools))


_pools, usage = weakref.WeakSet(), Usage()


def charge(storage):
    """Until the storage is freed."""
    size, pool = storage.nbytes() + -storage.nbytes() % 512, state.capturing and state.capturing.pool()
    with _lock:
        more = max(pool.used + size - pool.most, 0) if pool else size
        if more > (free := state.total_bytes - usage.reserved):
            raise torch.OutOfMemoryError(f"Tried to allocate {size:,} bytes, and the card has {free:,} free.")
        _count(pool, size)
        usage.peak = max(usage.peak, usage.reserved)
    storage.pool = pool
    weakref.finalize(storage, _count, pool, -size).atexit = False


def _count(pool, size):
    with _lock:
        if pool:
            pool.used += size
            pool.most = max(pool.most, pool.used)
        else:
            usage.loose += size
