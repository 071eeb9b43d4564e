"""The events of a group of requests, for a thread or for an event loop to read."""

import asyncio
import contextlib
import queue
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

from octavo.api.frontend import Frontend
from octavo_protocol import End, Event, Request

Tagged = tuple[int, Event]
"""An event, after its request's place in the group."""


class _Events:
    """Submits when built. Leaving the `with` block aborts what has not ended."""

    def __init__(self, frontend: Frontend, requests: Sequence[Request]) -> None:
        self._frontend = frontend
        self._open_choices = sum(request.sampling.n for request in requests)
        self._keys = frontend.submit(requests, [partial(self._put, place) for place in range(len(requests))])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def abort(self) -> None:
        """Each open choice gets an End whose reason is "abort"."""
        self._frontend.abort(self._keys)

    def _put(self, place: int, events: list[Event]) -> None:
        raise NotImplementedError


class Events(_Events):
    def __init__(self, frontend: Frontend, requests: Sequence[Request]) -> None:
        self._queue: queue.SimpleQueue[tuple[int, list[Event]]] = queue.SimpleQueue()
        super().__init__(frontend, requests)

    def __iter__(self) -> Iterator[Tagged]:
        while self._open_choices:
            place, events = self._queue.get()
            for event in events:
                self._open_choices -= isinstance(event, End)
                yield place, event

    def _put(self, place: int, events: list[Event]) -> None:
        self._queue.put((place, events))


class AsyncEvents(_Events):
    """Each iteration gives all events that have arrived, so that a slow reader catches up in one go."""

    def __init__(self, frontend: Frontend, requests: Sequence[Request]) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Tagged] = deque()
        self._arrived = asyncio.Event()
        super().__init__(frontend, requests)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Tagged]:
        if not self._open_choices:
            raise StopAsyncIteration
        while not self._queue:
            await self._arrived.wait()
            self._arrived.clear()
        events = [self._queue.popleft() for _ in range(len(self._queue))]
        self._open_choices -= sum(isinstance(event, End) for _, event in events)
        return events

    def _put(self, place: int, events: list[Event]) -> None:
        self._queue.extend([(place, event) for event in events])
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(self._arrived.set)
