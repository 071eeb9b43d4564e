"""The built-in transports, and finding one by name."""

from octavo_comm.connection import BuiltinConnection
from octavo_comm.interface import BlockSource, Connection, Listener, Transport
from octavo_comm.listener import BuiltinListener
from octavo_comm.settings import Identity, Options
from octavo_comm.shm.lane import SUPPORTED
from octavo_protocol import ErrorCode, OctavoError
from octavo_protocol.plugins import load_plugin, plugin_names

_GROUP = "octavo.transports"


class AutoTransport:
    paths: tuple[str, ...] = ("shm", "grpc") if SUPPORTED else ("grpc",)

    def serve(self, source: BlockSource, identity: Identity, address: str, options: Options) -> Listener:
        return BuiltinListener(self.paths, source, identity, address, options)

    def connect(self, address: str, identity: Identity, options: Options) -> Connection:
        return BuiltinConnection(self.paths, address, identity, options)


class GrpcTransport(AutoTransport):
    paths = ("grpc",)


class ShmTransport(AutoTransport):
    paths = ("shm",)

    def __init__(self) -> None:
        if not SUPPORTED:
            raise OctavoError(
                ErrorCode.NOT_IMPLEMENTED, "the shm transport needs Linux's memfd. Use auto.", "transport"
            )


def serve(
    source: BlockSource,
    identity: Identity,
    address: str = "127.0.0.1:0",
    *,
    transport: str = "auto",
    options: Options | None = None,
) -> Listener:
    """Serves `source` until the listener is closed. Port 0 is any free one."""
    return _find(transport).serve(source, identity, address, options or Options())


def connect(
    address: str, identity: Identity, *, transport: str = "auto", options: Options | None = None
) -> Connection:
    """A connection to the holder at `address`. This does not wait for the network."""
    return _find(transport).connect(address, identity, options or Options())


def _find(name: str) -> Transport:
    if name == "auto":
        return AutoTransport()
    if name not in plugin_names(_GROUP):
        choices = ", ".join(["auto", *plugin_names(_GROUP)])
        raise OctavoError.invalid(f"no transport is named {name!r}. Choose from {choices}.", "transport")
    transport: Transport = load_plugin(_GROUP, name, "transport")()
    return transport
