"""Threads for blocking work, kept apart by how long it may take, so that quick work never waits for slow."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from octavo_protocol import ErrorCode, OctavoError

T = TypeVar("T")

LARGE_BODY_BYTES = 256 << 10


class Lane:
    def __init__(self, name: str, threads: int, most_waiting: int) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(threads, f"octavo-{name}")
        self._room = threads + most_waiting

    async def admit(self, work: Callable[[], T]) -> T:
        """Like `run`, but refuses if too much is waiting."""
        if self._room <= 0:
            raise OctavoError(
                ErrorCode.RESOURCE_EXHAUSTED, f"too many {self._name} requests are waiting. Retry later."
            )
        return await self.run(work)

    async def run(self, work: Callable[[], T]) -> T:
        """Work that has not begun is dropped if the caller is cancelled."""
        self._room -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)
        finally:
            self._room += 1


class Lanes:
    def __init__(self) -> None:
        self.plain = Lane("plain", threads=2, most_waiting=4096)
        self.structured = Lane("structured", threads=4, most_waiting=1024)
        self.images = Lane("image", threads=8, most_waiting=256)  # Mostly waiting for downloads.
        # One at a time: tokenizing takes about a hundred times the text's size in memory.
        self.large = Lane("large", threads=1, most_waiting=1024)

    def choose(self, body_bytes: int, has_grammar: bool) -> Lane:
        if body_bytes > LARGE_BODY_BYTES:
            return self.large
        return self.structured if has_grammar else self.plain
