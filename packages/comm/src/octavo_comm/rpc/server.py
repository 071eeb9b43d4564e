"""The holder's gRPC service. Its messages are frames, as raw bytes."""

import hmac
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import xxhash

from octavo_comm import wire
from octavo_comm.holder import Holder, batch_bytes
from octavo_comm.operation import as_octavo_error, log
from octavo_comm.rpc.setup import SERVER_OPTIONS, SERVICE, TOKEN_KEY, server_credentials
from octavo_comm.settings import Options, check_same, split_address
from octavo_protocol import ErrorCode, OctavoError

# Beyond the pulls' own, so that a release gets through while every pull waits for its source.
_CONTROL_THREADS = 8
_MAX_QUEUED_CALLS = 1024
_LOOPBACK = ("127.0.0.1", "[::1]", "localhost")


class RpcServer:
    def __init__(
        self, holder: Holder, offers: dict[str, dict[str, bytes]], address: str, options: Options
    ) -> None:
        host, port = split_address(address)
        credentials = server_credentials(options)
        self._holder = holder
        self._offers = offers
        self._token = (options.token or "").encode()
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Hello": grpc.unary_unary_rpc_method_handler(self._hello),
            "Fetch": grpc.unary_stream_rpc_method_handler(self._fetch),
            "Release": grpc.unary_unary_rpc_method_handler(self._release),
        }
        self._threads = ThreadPoolExecutor(options.max_pulls + _CONTROL_THREADS, "octavo-comm-grpc")
        self._server = grpc.server(
            self._threads,
            [grpc.method_handlers_generic_handler(SERVICE, methods)],
            options=SERVER_OPTIONS,
            maximum_concurrent_rpcs=options.max_pulls + _MAX_QUEUED_CALLS,
        )
        try:
            if credentials:
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise OctavoError(
                ErrorCode.UNAVAILABLE,
                f"cannot listen on {address}. Choose a free port and an address of this host.",
                "address",
            ) from None
        self.address = f"{host}:{port}"
        if host not in _LOOPBACK and not options.token and not options.tls_ca:
            log.warning("anyone who reaches %s can ask for KV blocks. Set a token.", self.address)
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()
        self._threads.shutdown()

    def _open(self, frame: bytes, context: grpc.ServicerContext, kind: type[wire.H]) -> wire.H:
        token = next((value for key, value in context.invocation_metadata() if key == TOKEN_KEY), b"")
        if not isinstance(token, bytes) or not hmac.compare_digest(token, self._token):
            raise OctavoError.invalid("the token is not the holder's. Set the same on both sides.", "token")
        return wire.expect(wire.unpack(frame)[0], kind)

    def _hello(self, frame: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            check_same(self._holder.identity, self._open(frame, context, wire.Hello).identity)
        except OctavoError as error:
            return wire.pack(wire.Done(error.info))
        return wire.pack(wire.Welcome(self._offers))

    def _release(self, frame: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            self._holder.source.release(self._open(frame, context, wire.Release).ticket)
        except Exception as error:
            return wire.pack(wire.Done(as_octavo_error(error, "the holder's block source").info))
        return wire.pack(wire.Done())

    def _fetch(self, frame: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            fetch = self._open(frame, context, wire.Fetch)
            if "grpc" not in self._offers:
                raise wire.not_offered("grpc")
            yield from self._chunks(fetch, context)
        except OctavoError as error:
            yield wire.pack(wire.Done(error.info))
        else:
            yield wire.pack(wire.Done())

    def _chunks(self, fetch: wire.Fetch, context: grpc.ServicerContext) -> Iterator[bytes]:
        # Only the call's own deadline can cut off a frozen puller.
        if context.time_remaining() > wire.MAX_TIMEOUT * 2:
            raise OctavoError.invalid("the call has no deadline. Set one.", "timeout")
        fetch.timeout = min(fetch.timeout, context.time_remaining())
        with self._holder.serve(fetch) as pull:
            if not context.add_callback(pull.hang_up):
                pull.hang_up()
            buffer = memoryview(bytearray(batch_bytes(fetch.identity.layout, wire.MAX_PAYLOAD_BYTES)))
            offset = 0
            # gRPC asks for a frame only when flow control has room for it, which holds the source back.
            while blocks := pull.fill(buffer):
                for start in range(0, len(blocks), wire.MAX_PAYLOAD_BYTES):
                    payload = blocks[start : start + wire.MAX_PAYLOAD_BYTES]
                    checksum = xxhash.xxh3_64_intdigest(payload)
                    yield wire.pack(wire.Chunk(offset, len(payload), checksum), payload)
                    offset += len(payload)
