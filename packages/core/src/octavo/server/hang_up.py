"""Work that ends when its client leaves."""

import asyncio
import contextlib
from collections.abc import Awaitable

from starlette.types import Receive


async def run_until_hang_up(job: Awaitable[None], receive: Receive) -> bool:
    """Returns whether the job ended first. The request's body must have been read."""
    work = asyncio.ensure_future(job)
    hang_up = asyncio.ensure_future(receive())  # With the body read, nothing else can come.
    try:
        await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        was_running = work.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await work
    return not was_running
