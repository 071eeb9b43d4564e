"""What the engine asks of a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from octavo.models.spec import Shape
from octavo_backend import Backend, PagedCache


class Model(Protocol):
    @property
    def implementation(self) -> str:
        """`native` or `transformers`."""

    @property
    def spec(self) -> Shape: ...

    @property
    def backend(self) -> Backend: ...

    @property
    def ropes(self) -> Sequence[Tensor]:
        """The tables that were fixed at load, and so may depend on max_context."""

    def forward(self, ids: Tensor, positions: Tensor, cache: PagedCache) -> Tensor:
        """A state for each token in the cache's plan, from which `logits` goes on."""

    def logits(self, state: Tensor, /) -> Tensor:
        """May overwrite `state`."""
