"""The built-in connection: gRPC for control, and for the blocks shared memory where it can be had."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from typing_extensions import Buffer

from octavo_comm import wire
from octavo_comm.interface import Connection, Pull
from octavo_comm.operation import Operation, as_octavo_error, log, spawn
from octavo_comm.puller import Incoming
from octavo_comm.rpc.client import RpcClient
from octavo_comm.settings import Identity, Options, check_text
from octavo_comm.shm.client import ShmClient
from octavo_comm.shm.lane import Lane
from octavo_protocol import ErrorCode, OctavoError


class BuiltinConnection(Connection):
    def __init__(self, paths: Collection[str], address: str, identity: Identity, options: Options) -> None:
        self._paths = paths
        self._address = address
        self._identity = identity
        self._rpc = RpcClient(address, options)
        self._shm = ShmClient(identity.layout, options.channels)
        self._running: set[Operation] = set()
        self._changed = threading.Condition()
        self._closed = False
        self._told_of_fallback = False

    def handshake(self, timeout: float = 10.0) -> str:
        operation = Operation(_checked(timeout))
        self._begin(operation)
        with self._until_ended(operation):
            if lane := self._negotiate(operation):
                self._shm.put_back(lane, reusable=operation.end() is None)
            return "shm" if lane else "grpc"

    def pull(
        self,
        ticket: str,
        names: Sequence[bytes],
        buffers: Sequence[Buffer],
        *,
        timeout: float,
        on_progress: Callable[[Pull], object] | None = None,
    ) -> Pull:
        pull = Incoming(self._identity, ticket, names, buffers, _checked(timeout), on_progress)
        self._begin(pull)
        spawn("pull", self._run_pull, pull)
        return pull

    def release(self, ticket: str, *, timeout: float = 10.0) -> Future[None]:
        check_text(ticket, "ticket")
        operation = Operation(_checked(timeout))
        self._begin(operation)
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        spawn("release", self._run_release, ticket, operation, future)
        return future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            pulls = [operation for operation in self._running if isinstance(operation, Incoming)]
        for pull in pulls:
            pull.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        self._shm.close()
        self._rpc.close()

    def _begin(self, operation: Operation) -> None:
        with self._changed:
            if self._closed:
                raise OctavoError.invalid("the connection is closed. Connect again.")
            self._running.add(operation)

    @contextmanager
    def _until_ended(self, operation: Operation) -> Iterator[None]:
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(operation)
                self._changed.notify_all()

    def _negotiate(self, operation: Operation) -> Lane | None:
        """Shakes hands. Returns a lane of shared memory, or None for gRPC."""
        offers = self._rpc.ask("Hello", wire.Hello(self._identity), wire.Welcome, operation).offers
        shared = [path for path in self._paths if path in offers]
        if not shared:
            raise wire.not_offered(" or ".join(self._paths))
        if "shm" in shared and (lane := self._shm.open(offers["shm"], operation)):
            return lane
        if "grpc" not in shared:
            raise OctavoError(
                ErrorCode.UNAVAILABLE,
                f"the holder at {self._address} shares no memory with this process: it is on another host or "
                "in another network namespace. Set transport to auto on both sides.",
                "transport",
            )
        if "shm" in self._paths and not self._told_of_fallback:
            self._told_of_fallback = True
            log.info("no shared memory with %s; its blocks come over gRPC", self._address)
        return None

    def _run_pull(self, pull: Incoming) -> None:
        lane = failure = None
        with self._until_ended(pull):
            try:
                if "shm" in self._paths:
                    lane = self._shm.reuse() or self._negotiate(pull)
                if lane:
                    self._shm.fetch(lane, pull)
                else:
                    self._rpc.fetch(pull)
            except Exception as error:
                failure = as_octavo_error(error, "the puller")
            failure = pull.end(failure)
            if lane:
                self._shm.put_back(lane, reusable=failure is None)
            pull.complete()

    def _run_release(self, ticket: str, operation: Operation, future: Future[None]) -> None:
        with self._until_ended(operation):
            try:
                self._rpc.ask("Release", wire.Release(ticket), wire.Done, operation)
            except Exception as error:
                future.set_exception(as_octavo_error(error, "the puller"))
            else:
                future.set_result(None)


def _checked(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= wire.MAX_TIMEOUT:
        raise OctavoError.invalid(
            f"timeout is {timeout!r}; it must be above 0 and at most {wire.MAX_TIMEOUT} seconds.", "timeout"
        )
    return timeout
