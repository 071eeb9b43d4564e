"""The one kind of class that this package defines: frozen, validated, built by keyword."""

from typing import TypeVar, dataclass_transform

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(Field,))
def record(cls: type[T]) -> type[T]:
    config = ConfigDict(extra="forbid")
    return dataclass(cls, frozen=True, kw_only=True, config=config)  # type: ignore[return-value]
