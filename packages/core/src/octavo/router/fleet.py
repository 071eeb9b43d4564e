"""The workers: they join, leave, and are checked all the time."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection
from typing import TypeVar

import aiohttp
from pydantic import ValidationError

from octavo.config.router import RouterSettings
from octavo.router.worker import Role, State, Worker
from octavo.server import routed
from octavo.server.worker import STATE
from octavo_protocol import ErrorCode, OctavoError

T = TypeVar("T")

MOST_WORKERS = 1024
_CHECK_SECONDS = {True: 1.0, False: 0.25}
"""Between two checks, by whether the worker is ready."""

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, settings: RouterSettings, session: aiohttp.ClientSession) -> None:
        self.settings = settings
        self.workers: dict[str, Worker] = {}
        self.credentials = {routed.TOKEN: settings.kv_token} if settings.kv_token else {}
        self._session = session
        self._watchers: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Condition()

    def join(self, url: str, role: Role) -> Worker:
        if url in self.workers:
            raise OctavoError.invalid(f"{url} is a worker already. Name each once.", "url")
        if len(self.workers) == MOST_WORKERS:
            raise OctavoError.invalid(f"there are {MOST_WORKERS} workers, which is the most. Remove one.")
        worker = self.workers[url] = Worker(url, role, self._session)
        watcher = asyncio.create_task(self._watch(worker))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return worker

    def leave(self, url: str) -> bool:
        """Its open requests go on."""
        return self.workers.pop(url, None) is not None

    def ready(self, *, prefill: bool = False) -> list[Worker]:
        return [w for w in self.workers.values() if w.ready and (w.role == "prefill") == prefill]

    async def wait_for_workers(self, but: Collection[Worker] = ()) -> list[Worker]:
        """Those that can generate."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.worker_timeout):
                return await self.wait_until(lambda: [worker for worker in self.ready() if worker not in but])
        raise no_worker()

    async def wait_until(self, condition: Callable[[], T]) -> T:
        async with self._changed:
            return await self._changed.wait_for(condition)

    async def check(self, worker: Worker) -> None:
        try:
            async with asyncio.timeout(self.settings.worker_timeout):
                async with worker.call("GET", STATE, self.credentials) as response:
                    problem = self._judge(worker, response.status, await response.read())
        except TimeoutError:
            problem = f"it did not answer within {self.settings.worker_timeout:g} s"
            worker.abandon()
        except (aiohttp.ClientError, ValueError):
            problem = "it cannot be reached"
        worker.set_problem(problem)
        async with self._changed:
            self._changed.notify_all()

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)

    async def _watch(self, worker: Worker) -> None:
        while self.workers.get(worker.url) is worker or worker.load:
            worker.check_now.clear()
            await self.check(worker)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS[worker.ready]):
                    await worker.check_now.wait()

    def _judge(self, worker: Worker, status: int, body: bytes) -> str | None:
        """Why the worker cannot be used, if it cannot."""
        if status == 503:
            return "it is loading or stopping"
        try:
            state = State.model_validate_json(body)
        except ValidationError:
            return "it is no Octavo server of this version"
        if state.version != routed.VERSION:
            return f"it speaks version {state.version}, and this router {routed.VERSION}"
        others = {other.state.model for other in self.ready() if other.state and other is not worker}
        if worker.role != "prefill" and others - {state.model}:
            return "its model's name is not that of the other workers"
        is_new = worker.state is None or worker.state.instance != state.instance
        worker.state = state
        if is_new:
            worker.prefixes.clear()
            if worker.role != "worker" and not worker.splits:
                cure = "Give both the same --kv-token"
                cure = cure if state.role == worker.role else f"Start it with --role {worker.role}"
                log.warning("%s takes no part in split requests. %s.", worker.url, cure)
        return None


def no_worker() -> OctavoError:
    return OctavoError(
        ErrorCode.UNAVAILABLE, "no worker is ready to generate. Retry soon; the router's log says why."
    )
