"""What a side is, and how it talks."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path

from octavo_protocol import KVLayout, OctavoError

MAX_TEXT = 1024
MAX_CHANNELS = 64
MAX_PULLS = 1024

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]{2,45}\]|[A-Za-z0-9._-]{1,253}):([0-9]{1,5})")
_GRPC_SCHEMES = ("unix", "unix-abstract", "vsock", "external")  # A server would not take these for hosts.


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Two sides exchange blocks only if all of this is equal."""

    weights_id: str
    numerics_id: str
    layout: KVLayout

    def __post_init__(self) -> None:
        check_text(self.weights_id, "weights_id")
        check_text(self.numerics_id, "numerics_id")


@dataclass(frozen=True, kw_only=True)
class Options:
    """One value can serve both sides."""

    token: str | None = field(default=None, repr=False)
    """A secret that both sides must share. Without TLS it travels in the clear."""
    tls_cert: str | Path | None = None
    """This side's PEM certificate chain. A holder needs it for TLS."""
    tls_key: str | Path | None = None
    tls_ca: str | Path | None = None
    """The PEM roots that must have signed the other side's certificate. A puller needs it for TLS."""
    channels: int = 2
    """How many connections a puller keeps open. Each pull takes the least busy."""
    max_pulls: int = 64
    """How many pulls a holder serves at once."""

    def __post_init__(self) -> None:
        if self.token is not None:
            check_text(self.token, "token")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise OctavoError.invalid("tls_cert and tls_key go together. Set both or neither.", "tls_key")
        for name, limit in (("channels", MAX_CHANNELS), ("max_pulls", MAX_PULLS)):
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= limit:
                raise OctavoError.invalid(f"{name} is {value!r}; it must be from 1 to {limit}.", name)


def check_text(value: str, name: str) -> None:
    if not isinstance(value, str) or not 1 <= len(value) <= MAX_TEXT or not value.isprintable():
        raise OctavoError.invalid(f"{name} must be a string of 1 to {MAX_TEXT} printable characters.", name)


def check_same(holder: Identity, puller: Identity) -> None:
    """Refuses a mismatch, naming every value that differs."""
    ours, theirs = _flatten(holder), _flatten(puller)
    if names := [name for name in ours if ours[name] != theirs[name]]:
        causes = "; ".join(
            f"{name} is {ours[name]!r} on the holder and {theirs[name]!r} on the puller" for name in names
        )
        raise OctavoError.invalid(f"{causes}. Run the same model, build and settings on both.", names[0])


def _flatten(identity: Identity) -> dict[str, object]:
    layout = {f"layout.{part.name}": getattr(identity.layout, part.name) for part in fields(identity.layout)}
    return {"weights_id": identity.weights_id, "numerics_id": identity.numerics_id, **layout}


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or match[1] in _GRPC_SCHEMES or int(match[2]) > 65535:
        raise OctavoError.invalid(
            f"the address {address[:300]!r} is not HOST:PORT. Write it like 10.0.0.2:7000 or [::1]:7000.",
            "address",
        )
    return match[1], int(match[2])
