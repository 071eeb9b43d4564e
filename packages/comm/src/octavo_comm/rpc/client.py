"""The puller's gRPC channels."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from octavo_comm import wire
from octavo_comm.operation import Operation, too_late
from octavo_comm.puller import Incoming
from octavo_comm.rpc.setup import CHANNEL_OPTIONS, SERVICE, TOKEN_KEY, channel_credentials
from octavo_comm.settings import Options, split_address
from octavo_protocol import ErrorCode, OctavoError

_CODES = {
    grpc.StatusCode.UNAVAILABLE: ErrorCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED: ErrorCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ErrorCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED: ErrorCode.NOT_IMPLEMENTED,
}


class RpcClient:
    def __init__(self, address: str, options: Options) -> None:
        split_address(address)
        credentials = channel_credentials(options)
        target = f"dns:///{address}"  # So that no host name is taken for one of gRPC's schemes.
        self._address = address
        self._metadata = ((TOKEN_KEY, options.token.encode()),) if options.token else ()
        self._lock = threading.Lock()
        self._calls = {
            grpc.secure_channel(target, credentials, CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(target, CHANNEL_OPTIONS): 0
            for _ in range(options.channels)
        }

    def close(self) -> None:
        for channel in self._calls:
            channel.close()

    def ask(self, method: str, request: wire.Header, reply: type[wire.H], operation: Operation) -> wire.H:
        with self._channel(operation) as channel:
            stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{SERVICE}/{method}")
            call = stub.future(wire.pack(request), operation.remaining(), self._metadata)
            operation.on_cancel(call.cancel)
            return wire.expect(wire.unpack(call.result())[0], reply)

    def fetch(self, pull: Incoming) -> None:
        with self._channel(pull) as channel:
            stub: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/Fetch")
            request = pull.request()
            call = stub(wire.pack(request), request.timeout, self._metadata)
            pull.on_cancel(call.cancel)
            header = None
            for frame in call:
                header, payload = wire.unpack(frame)
                if isinstance(header, wire.Chunk):
                    pull.accept(header, payload)
            if header is None:
                raise wire.malformed("the stream is empty")
            pull.conclude(header)

    @contextmanager
    def _channel(self, operation: Operation) -> Iterator[grpc.Channel]:
        """Lends the least busy channel, and translates its failures."""
        with self._lock:
            channel = min(self._calls, key=self._calls.__getitem__)
            self._calls[channel] += 1
        try:
            yield channel
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            operation.remaining()  # Our own cancellation or deadline is the better explanation.
            raise self._translate(error) from None
        finally:
            with self._lock:
                self._calls[channel] -= 1

    def _translate(self, error: Exception) -> OctavoError:
        assert isinstance(error, grpc.Call)
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return too_late()
        return OctavoError(
            _CODES.get(error.code(), ErrorCode.KV_TRANSFER_FAILED),
            f"the call to {self._address} failed: {error.details()!r}. "
            "Check that a holder runs there, with TLS settings that match.",
        )
