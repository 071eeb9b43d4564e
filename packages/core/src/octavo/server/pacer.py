"""Wakes the streams that have news, in turns.

A write costs more than a token does. So the event loop rests after each turn, for twice as long as the turn
took. That is nothing with a few streams; with hundreds of fast ones, a write carries several chunks.
"""

import asyncio
import contextlib
import time
from collections import deque

REST_PER_WORK = 2
MOST_REST_SECONDS = 0.05


class Pacer:
    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._turn_is_coming = False

    def wake(self, loop: asyncio.AbstractEventLoop, reader: asyncio.Event) -> None:
        """For any thread."""
        self._due.append(reader)
        if not self._turn_is_coming:
            self._turn_is_coming = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(self._turn, loop)

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        for _ in range(len(self._due)):
            self._due.popleft().set()
        # Runs after the tasks that were just woken.
        loop.call_soon(self._rest, loop, time.thread_time())

    def _rest(self, loop: asyncio.AbstractEventLoop, began: float) -> None:
        seconds = min(REST_PER_WORK * (time.thread_time() - began), MOST_REST_SECONDS)
        loop.call_later(seconds, self._resume, loop)

    def _resume(self, loop: asyncio.AbstractEventLoop) -> None:
        # Cleared before looking, so that no wake falls between the two.
        self._turn_is_coming = False
        if self._due:
            self._turn_is_coming = True
            self._turn(loop)
