"""An engine of the benchmark's own, in a child process as a server's is, and timed with no HTTP between."""

import asyncio
import random
import time

from octavo.api.frontend import Frontend
from octavo.bench.load import REPORT_VERSION, Ask, Json, Timing, at_concurrency
from octavo.bench.prompts import random_asks
from octavo.config.settings import EngineSettings
from octavo_protocol import Delta, End, Event, OctavoError, SamplingParams


class LocalEngine:
    def __init__(self, model: str, settings: EngineSettings) -> None:
        self.frontend = frontend = Frontend(model, settings, own_process=True)
        try:
            frontend.adapters.use_the_only_one()
        except OctavoError:
            frontend.close()
            raise
        self.most_blocks = 0
        """The most that were in use after a step."""
        self._model = model
        self._settings = settings.model_dump(mode="json", exclude_defaults=True, exclude={"kv_token"})
        self._rng = random.Random()
        self._ids = list(range(frontend.info.vocab_size))
        if frontend.has_tokenizer:
            self._ids = sorted(set(self._ids[: frontend.tokenizer.size]) - frontend.tokenizer.special_ids)

    def close(self) -> None:
        self.frontend.close()

    def describe(self) -> Json:
        info = self.frontend.info
        facts = {"device": info.device, "kernels": info.kernels, "dtype": info.dtype}
        return {"version": REPORT_VERSION, "model": self._model, "settings": self._settings, **facts}

    def asks(self, count: int, input_len: int, output_len: int, prefix_len: int = 0) -> list[Ask]:
        if (length := prefix_len + input_len + output_len) > (context := self.frontend.info.max_context):
            raise OctavoError.invalid(
                f"a prompt and its answer have {length} tokens; the context is {context}. "
                "Shorten them, or raise --max-context and --kv-cache-size."
            )
        return random_asks(self._rng, count, prefix_len, input_len, output_len, self._ids)

    def run(self, asks: list[Ask], users: int, temperature: float = 0, top_p: float = 1) -> list[Timing]:
        async def send(ask: Ask) -> Timing:
            how = {"temperature": temperature, "top_p": top_p, "top_k": 0, "repetition_penalty": 1.0}
            return await self._send(ask, how)

        return asyncio.run(at_concurrency(send, asks, users))

    async def _send(self, ask: Ask, how: Json) -> Timing:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        params = SamplingParams(max_tokens=ask.output_tokens, ignore_eos=True, **how)
        timing = Timing()

        def note(events: list[Event]) -> None:
            now = time.perf_counter()
            self.most_blocks = max(self.most_blocks, self.frontend.stats.kv_blocks_used)
            # The first token counts even if its text is held back, as a part of a character is.
            if not timing.arrivals or any(isinstance(event, Delta) for event in events):
                timing.arrivals.append(now)
            if isinstance(end := events[-1], End):
                timing.prompt_tokens, timing.cached_tokens = len(ask.prompt), end.metrics.cached_tokens
                timing.output_tokens, timing.ended = end.metrics.completion_tokens, now
                timing.error = end.error.message if end.error else None
                if not loop.is_closed():
                    loop.call_soon_threadsafe(ended.set)

        try:
            self.frontend.submit([self.frontend.request(ask.prompt, params)], [note])
        except OctavoError as error:
            timing.error, timing.ended = error.message, time.perf_counter()
        else:
            await ended.wait()
        return timing
