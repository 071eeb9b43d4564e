"""Answers the lines that a job's results lack."""

import asyncio
from collections.abc import Awaitable, Callable

from octavo.jobs.lines import Json, Line, parse_line, read_texts
from octavo.jobs.order import in_prefix_order
from octavo.jobs.results import Results
from octavo_protocol import OctavoError

Answer = Callable[[Line], Awaitable[tuple[Json | None, Json | None]]]
"""Gives a row's response and its error. It raises only to end the whole job."""


async def run_job(results: Results, answer: Answer, at_once: int, on_row: Callable[[], None]) -> None:
    missing = (pair for pair in read_texts(results.source) if not results.is_done(pair[0]))
    lines = in_prefix_order(parse_line(*pair) for pair in missing)

    async def work() -> None:
        for line in lines:
            results.add(line, *await answer(line))
            on_row()
            await asyncio.sleep(0)  # A bad line is answered without a wait, and a file may have no others.

    workers = [asyncio.create_task(work()) for _ in range(min(at_once, results.total))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    if results.completed + results.failed < results.total:
        raise OctavoError.invalid(f"{results.source} shrank while the job ran. Restore it, and run it again.")
