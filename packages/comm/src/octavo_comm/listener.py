"""The built-in listener: a gRPC port, and beside it a socket for shared memory."""

from collections.abc import Collection
from contextlib import ExitStack

from octavo_comm.holder import Holder
from octavo_comm.interface import BlockSource, Listener
from octavo_comm.rpc.server import RpcServer
from octavo_comm.settings import Identity, Options
from octavo_comm.shm.server import ShmServer


class BuiltinListener(Listener):
    def __init__(
        self, paths: Collection[str], source: BlockSource, identity: Identity, address: str, options: Options
    ) -> None:
        self._holder = Holder(source, identity, options.max_pulls)
        offers: dict[str, dict[str, bytes]] = {"grpc": {}} if "grpc" in paths else {}
        with ExitStack() as servers:
            if "shm" in paths:
                shm = ShmServer(self._holder)
                servers.callback(shm.close)
                offers["shm"] = shm.offer
            rpc = RpcServer(self._holder, offers, address, options)
            servers.callback(rpc.close)
            self._servers = servers.pop_all()
        self.address = rpc.address

    def close(self) -> None:
        self._holder.cancel_all()
        self._servers.close()
