"""Whether weights fit in a device's memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from octavo_backend import Backend
from octavo_protocol import ErrorCode, OctavoError


@contextmanager
def room_for_weights(needed: int, backend: Backend, cure: str, whose: str = "the") -> Iterator[None]:
    """Load them inside. A matrix on its way takes memory too, so even a model that fits can be refused."""
    free = backend.free_memory()

    def refusal(more: str) -> OctavoError:
        problem = f"{whose} weights need {needed:,} bytes{more} and {free:,} are free"
        return OctavoError(ErrorCode.RESOURCE_EXHAUSTED, f"{problem}. {cure}")

    if needed > free:
        raise refusal("")
    try:
        yield
    except torch.OutOfMemoryError:
        raise refusal(", and more while they load,") from None
