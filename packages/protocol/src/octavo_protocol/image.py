"""An image in a prompt."""

import hashlib
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from octavo_protocol.record import record


@record
class PromptImage:
    """Its features stand in for the model's image tokens from `start` up to `end`."""

    data: Annotated[bytes, Field(min_length=1, repr=False, strict=True)]
    """A PNG, JPEG, WebP or GIF file."""
    start: NonNegativeInt
    end: PositiveInt
    grid: tuple[PositiveInt, PositiveInt]
    """The rows and columns of its features."""
    detail: Literal["high", "low"] = "high"

    @cached_property
    def digest(self) -> bytes:
        """For one model, images with the same digest have the same features."""
        return hashlib.sha256(hashlib.sha256(self.data).digest() + self.detail.encode()).digest()
