"""A step of the largest size, run before the cache is sized, so that the cache can take all that is left."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from octavo.engine.messages import EngineInfo
from octavo.engine.runner import Runner
from octavo.models.lora import read_lora
from octavo_backend import Backend
from octavo_protocol import ErrorCode, OctavoError


@contextmanager
def trial_step(
    backend: Backend, info: EngineInfo, new_runner: Callable[[EngineInfo], Runner], adapters: Iterable[Path]
) -> Iterator[None]:
    """Inside, a runner holds all the memory that one with these adapters needs beside its cache."""
    if not backend.warms_up:
        yield
        return
    free = backend.free_memory()
    try:
        runner = new_runner(info)
        runner.warm_up(only_largest=True)
    except torch.OutOfMemoryError:
        raise OctavoError(
            ErrorCode.RESOURCE_EXHAUSTED,
            f"a step of {info.max_batch_tokens:,} tokens needs more than the {free:,} bytes that are free "
            "beside the weights. Lower --max-batch-tokens or --max-running, or use --quantize.",
        ) from None
    for key, folder in enumerate(adapters):
        runner.load_adapter(key, read_lora(folder), only_largest=True)
    yield
