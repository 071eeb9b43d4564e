"""The msgpack form of a message: `[version, kind, fields]`."""

from functools import cache
from typing import Any

import msgpack
from pydantic import TypeAdapter, ValidationError

from octavo_protocol.errors import ErrorCode, ErrorInfo, OctavoError
from octavo_protocol.events import Delta, End, Metrics, Start
from octavo_protocol.kv import KVLayout
from octavo_protocol.request import Request
from octavo_protocol.sampling import SamplingParams

WIRE_VERSION = 1

Message = Request | SamplingParams | Start | Delta | End | Metrics | ErrorInfo | KVLayout

_CLASSES: dict[str, type[Message]] = {
    "request": Request,
    "sampling": SamplingParams,
    "start": Start,
    "delta": Delta,
    "end": End,
    "metrics": Metrics,
    "error": ErrorInfo,
    "kv_layout": KVLayout,
}
_KINDS = {cls: kind for kind, cls in _CLASSES.items()}


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_CLASSES[kind])


def encode(message: Message) -> bytes:
    # Defaults stay out, so that an older reader refuses a newer field only when it is really used.
    kind = _KINDS[type(message)]
    fields = _adapter(kind).dump_python(message, exclude_defaults=True)
    data: bytes = msgpack.packb([WIRE_VERSION, kind, fields])
    return data


def decode(data: bytes) -> Message:
    try:
        version, *rest = msgpack.unpackb(data, strict_map_key=False, use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise OctavoError.invalid(f"not an Octavo message: {error}") from None
    if type(version) is not int:
        raise OctavoError.invalid("not an Octavo message: it has no version")
    if version != WIRE_VERSION:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"the message has wire version {version}; this side reads {WIRE_VERSION}. "
            "Install the same octavo-protocol on both sides.",
        )
    if len(rest) != 2 or not isinstance(rest[0], str) or rest[0] not in _CLASSES:
        raise OctavoError.invalid(f"not an Octavo message: its kind is none of {', '.join(_CLASSES)}")
    try:
        message: Message = _adapter(rest[0]).validate_python(rest[1])
    except ValidationError as error:
        raise OctavoError.from_validation(error) from None
    return message
