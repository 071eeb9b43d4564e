"""The one way from a body to a response, whatever the dialect."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo.api.streams import Tagged
from octavo.server.census import check_values
from octavo.server.dialects.base import Body, Reply, parse_body
from octavo.server.errors import Json
from octavo.server.exchange import Exchange
from octavo.server.generation import Generation
from octavo.server.lanes import LARGE_BODY_BYTES

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_EVENTS_A_TURN = 256
"""The event loop renders at most so many tokens before it turns to other requests."""
_LARGE_RESPONSE = 1 << 16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Json | bytes) -> Response:
    return Response(
        content if isinstance(content, bytes) else to_json(content), media_type="application/json"
    )


async def prepare(exchange: Exchange, kind: type[B], work: Callable[[Exchange, B], T]) -> T:
    """Parses the body, and does the blocking `work` on it away from the event loop."""
    lanes, data = exchange.service.lanes, exchange.body
    async with exchange.deadline():
        if len(data) > LARGE_BODY_BYTES:
            await lanes.large.admit(lambda: check_values(data, exchange.service.settings.max_body_size))
            body = await lanes.large.admit(lambda: parse_body(kind, data))
        else:
            body = parse_body(kind, data)
        exchange.service.check_model(body.model)
        exchange.model_name = body.model or exchange.model_name
        if exchange.service.frontend.images and body.may_have_images:
            return await lanes.images.admit(lambda: work(exchange, body))
        return await lanes.choose(len(data), body.has_grammar).admit(lambda: work(exchange, body))


async def generate(exchange: Exchange, kind: type[B], dialect: Callable[[Exchange, B], Reply]) -> Response:
    def begin(exchange: Exchange, body: B) -> Reply:
        reply = dialect(exchange, body)
        reply.requests = exchange.as_routed(reply.requests)
        return reply

    reply = await prepare(exchange, kind, begin)
    if reply.streamed:
        return _EventStream(exchange, reply)
    async with exchange.deadline():
        with Generation(exchange, reply.requests, streamed=False) as generation:
            events = [event async for arrived in generation for event in arrived]
    if generation.size <= _EVENTS_A_TURN:
        return json_response(reply.whole(events))
    lanes = exchange.service.lanes
    lane = lanes.large if generation.size > _LARGE_RESPONSE else lanes.plain
    return await lane.run(lambda: json_response(reply.whole(events)))


class _EventStream(Response):
    def __init__(self, exchange: Exchange, reply: Reply) -> None:
        super().__init__()
        self._exchange = exchange
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Submitted before the status is sent, so that a refusal can still have its own.
        generation = Generation(self._exchange, self._reply.requests, streamed=True)
        try:
            with generation:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                async with self._exchange.deadline():
                    await self._relay(generation, self._exchange.send_piece)
            last = self._frames(self._reply.end())
        except Exception as error:
            last = self._frames(self._reply.fail(self._exchange.fail(error)))
        await send({"type": "http.response.body", "body": last + self._reply.last_frame})

    async def _relay(self, generation: Generation, send: Send) -> None:
        async for arrived in generation:
            for start in range(0, len(arrived), _EVENTS_A_TURN):
                if start:
                    await asyncio.sleep(0)
                if frames := self._render(arrived[start : start + _EVENTS_A_TURN]):
                    await send({"type": "http.response.body", "body": frames, "more_body": True})

    def _render(self, events: list[Tagged]) -> bytes:
        return self._frames(chunk for place, event in events for chunk in self._reply.feed(place, event))

    def _frames(self, chunks: Iterable[Json]) -> bytes:
        # ASCII only: some clients also end a line at U+2028 or U+0085.
        if self._reply.names_events:
            frames = [
                b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), to_json(chunk, ensure_ascii=True))
                for chunk in chunks
            ]
        else:
            frames = [b"data: %b\n\n" % to_json(chunk, ensure_ascii=True) for chunk in chunks]
        return b"".join(frames)
