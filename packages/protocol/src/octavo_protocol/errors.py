"""Error codes, the exception that carries one, and its form in a stream."""

from enum import StrEnum
from typing import Any, Self

from pydantic import ValidationError

from octavo_protocol.record import record


class ErrorCode(StrEnum):
    INVALID_ARGUMENT = "invalid_argument"
    RESOURCE_EXHAUSTED = "resource_exhausted"
    UNAVAILABLE = "unavailable"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    NOT_IMPLEMENTED = "not_implemented"
    KV_TRANSFER_FAILED = "kv_transfer_failed"
    INTERNAL = "internal"


@record
class ErrorInfo:
    code: ErrorCode
    message: str
    param: str | None = None


class OctavoError(Exception):
    """A failure whose message names the cause and the cure. `param` is the field at fault, if one is."""

    def __init__(self, code: ErrorCode, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message, self.param)

    @property
    def info(self) -> ErrorInfo:
        return ErrorInfo(code=self.code, message=self.message, param=self.param)

    @classmethod
    def from_info(cls, info: ErrorInfo) -> Self:
        return cls(info.code, info.message, info.param)

    @classmethod
    def invalid(cls, message: str, param: str | None = None) -> Self:
        return cls(ErrorCode.INVALID_ARGUMENT, message, param)

    @classmethod
    def from_validation(cls, error: ValidationError) -> Self:
        """The first of pydantic's complaints, in one line that does not repeat the input."""
        first = error.errors(include_input=False, include_url=False)[0]
        path = ".".join(str(part) for part in first["loc"])
        message = first["msg"].removeprefix("Value error, ")
        return cls.invalid(f"{path}: {message}" if path else message, path or None)
