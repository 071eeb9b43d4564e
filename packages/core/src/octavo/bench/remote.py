"""`octavo bench serve`: times the streams of any OpenAI-compatible server."""

import contextlib
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from pydantic_core import from_json

from octavo.bench.load import REPORT_VERSION, Ask, Json, Timing, at_concurrency, at_rate, summarize
from octavo_protocol import ErrorCode, OctavoError

_MAX_EVENT_BYTES = 1 << 20
_MAX_ERROR_BYTES = 300
_SAID = ("content", "reasoning", "reasoning_content", "tool_calls")
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError)
_FAULTS = (aiohttp.ClientError, HttpProcessingError, TimeoutError, *_WRONG_SHAPE)


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str
    model: str | None
    api_key: str | None
    chat: bool
    ignore_eos: bool
    timeout: float

    @property
    def base(self) -> str:
        url = self.url.rstrip("/")
        return url if url.endswith("/v1") else f"{url}/v1"


async def sweep(
    target: Target,
    loads: list[tuple[Json, list[Ask]]],
    rng: random.Random,
    **limits: float | None,
) -> Json:
    """A load is a `rate` or a `concurrency`, with its prompts. `limits` are those that goodput counts."""
    runs, first = [], loads[0][1][0]
    async with _connect(target) as client:
        if (warm_up := await client.send(Ask(first.prompt[:4], 2))).error:
            raise OctavoError(
                ErrorCode.UNAVAILABLE, f"a first request to {target.base} failed: {warm_up.error}"
            )
        for load, asks in loads:
            if "rate" in load:
                timings = await at_rate(client.send, asks, load["rate"], rng)
            else:
                timings = await at_concurrency(client.send, asks, load["concurrency"])
            runs.append(load | summarize(timings, **limits))
    return {"version": REPORT_VERSION, "model": client.model, **limits, "runs": runs}


@contextlib.asynccontextmanager
async def _connect(target: Target) -> AsyncIterator["_Client"]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {target.api_key}"} if target.api_key else {},
        timeout=aiohttp.ClientTimeout(total=target.timeout),
        read_bufsize=_MAX_EVENT_BYTES // 2,  # A line may be twice this.
    ) as session:
        yield _Client(session, target, target.model or await _first_model(session, target.base))


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/models", allow_redirects=False) as response:
            await _check_status(response)
            return str((await response.json(content_type=None))["data"][0]["id"])
    except _FAULTS as error:
        raise OctavoError(
            ErrorCode.UNAVAILABLE,
            f"cannot list the models at {base}: {_describe(error)}. "
            "Check the URL and --api-key, or give --model.",
        ) from None


class _Client:
    def __init__(self, session: aiohttp.ClientSession, target: Target, model: str) -> None:
        self.model = model
        self._session = session
        self._chat = target.chat
        self._url = f"{target.base}/chat/completions" if target.chat else f"{target.base}/completions"
        self._fixed: Json = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        self._fixed |= {"temperature": 0} | ({"ignore_eos": True} if target.ignore_eos else {})

    async def send(self, ask: Ask) -> Timing:
        asked = (
            {"messages": [{"role": "user", "content": ask.prompt}]} if self._chat else {"prompt": ask.prompt}
        )
        body = self._fixed | asked | {"max_tokens": ask.output_tokens}
        timing = Timing()
        try:
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                await _check_status(response)
                await self._read(response, timing)
        except _FAULTS as error:
            timing.error = _describe(error)
        timing.ended = time.perf_counter()
        return timing

    async def _read(self, response: aiohttp.ClientResponse, timing: Timing) -> None:
        finished: float | None = None
        usage: Json = {}
        async for line in response.content:
            now = time.perf_counter()
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            chunk = from_json(data)
            if chunk.get("error"):
                raise ValueError(f"the stream broke: {data[:_MAX_ERROR_BYTES]!r}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                if self._has_tokens(choice):
                    timing.arrivals.append(now)
                if choice.get("finish_reason"):
                    finished = now
        if finished is None:
            raise ValueError("the stream ended with no finish_reason")
        timing.output_tokens = int(usage.get("completion_tokens", len(timing.arrivals)))
        timing.prompt_tokens = int(usage["prompt_tokens"]) if "prompt_tokens" in usage else None
        timing.chunks_as_tokens = "completion_tokens" not in usage
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        timing.cached_tokens = None if cached is None else int(cached)
        timing.arrivals = timing.arrivals or [finished]

    def _has_tokens(self, choice: Any) -> bool:
        if self._chat:
            return any((choice.get("delta") or {}).get(name) for name in _SAID)
        return bool(choice.get("text")) or not choice.get("finish_reason")  # With no tokenizer, no text.


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(f"status {response.status}, {await response.content.read(_MAX_ERROR_BYTES)!r}")


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no whole answer within --timeout"
    text = str(error) if isinstance(error, ValueError | aiohttp.ClientError) else f"a bad answer: {error!r}"
    return "".join(filter(str.isprintable, text))[: 2 * _MAX_ERROR_BYTES] or type(error).__name__
