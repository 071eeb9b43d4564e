"""`data_parallel`: servers that the router starts, and starts again if they die. They cannot outlive it."""

import asyncio
import logging
import pickle
import socket
import sys
from typing import Any

from octavo.config.server import ServerSettings
from octavo.router.fleet import Fleet
from octavo_protocol import ErrorCode, OctavoError

log = logging.getLogger(__name__)


async def keep_replica(index: int, model: str, settings: ServerSettings, fleet: Fleet) -> None:
    """Runs until it is cancelled, or raises if the replica cannot load."""
    orders = pickle.dumps((model, _own_settings(index, settings), index, settings.data_parallel))
    while True:
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "octavo.server.replica", str(listener.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the router, which first finishes its requests.
            )
        worker = fleet.join(url, "worker")
        try:
            assert process.stdin
            process.stdin.write(orders)
            status = await process.wait()
        finally:
            fleet.leave(url)
            if process.returncode is None:
                process.kill()
                await process.wait()
        if worker.state is None:
            raise OctavoError(ErrorCode.UNAVAILABLE, f"replica {index} could not start. The log says why.")
        log.warning("Replica %d ended with status %d, and is started again.", index, status)


def _own_settings(index: int, settings: ServerSettings) -> ServerSettings:
    changes: dict[str, Any] = {"data_parallel": 1, "allowed_origins": (), "batch_store_size": 0}
    if settings.log_level == "info":
        changes["log_level"] = "warning"  # The router has a line for each request.
    if settings.disk_cache:
        changes["disk_cache"] = settings.disk_cache / f"replica-{index}"
        changes["disk_cache_size"] = settings.disk_cache_bytes // settings.data_parallel
    return settings.model_copy(update=changes)
