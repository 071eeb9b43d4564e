"""Names, options and credentials for gRPC."""

import ssl
from pathlib import Path

import grpc

from octavo_comm import wire
from octavo_comm.settings import Options
from octavo_protocol import OctavoError

SERVICE = "octavo.comm.Blocks"
TOKEN_KEY = "octavo-token-bin"

_BOTH = [
    ("grpc.max_receive_message_length", wire.MAX_FRAME_BYTES),
    ("grpc.max_send_message_length", wire.MAX_FRAME_BYTES),
    ("grpc.http2.max_frame_size", wire.MAX_FRAME_BYTES),  # The default cuts a chunk into 64 pieces.
]
SERVER_OPTIONS = [
    *_BOTH,
    ("grpc.so_reuseport", 0),  # Or a second holder would silently share the first one's port.
]
CHANNEL_OPTIONS = [
    *_BOTH,
    ("grpc.enable_http_proxy", 0),
    # A fixed window bounds how far a source runs ahead of its puller, and lets malloc reuse the buffers.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2 * wire.MAX_PAYLOAD_BYTES),
    # Not SingleThreadedUnaryStream: it is a little faster, but a cancelled call leaks its socket.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # Or all channels would share one TCP connection.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


def server_credentials(options: Options) -> grpc.ServerCredentials | None:
    ca, key, cert = _read_pems(options)
    if key and cert:
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)
    if ca:
        raise OctavoError.invalid("a holder with tls_ca needs tls_cert and tls_key too.", "tls_cert")
    return None


def channel_credentials(options: Options) -> grpc.ChannelCredentials | None:
    ca, key, cert = _read_pems(options)
    if ca:
        return grpc.ssl_channel_credentials(ca, key, cert)
    if cert:
        raise OctavoError.invalid("a puller with tls_cert needs tls_ca too, to check the holder.", "tls_ca")
    return None


def _read_pems(options: Options) -> list[bytes | None]:
    # gRPC reports a bad file only as a failure to bind or connect, so ssl reads them first.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    name = "tls_ca"
    try:
        if options.tls_ca is not None:
            context.load_verify_locations(options.tls_ca)
        name = "tls_cert"
        if options.tls_cert is not None:
            context.load_cert_chain(options.tls_cert, options.tls_key, password="")
        paths = (options.tls_ca, options.tls_key, options.tls_cert)
        return [None if path is None else Path(path).read_bytes() for path in paths]
    except OSError as error:
        raise OctavoError.invalid(
            f"cannot load {name}: {error}. Give PEM files, and the certificate's own key, unencrypted.",
            name,
        ) from None
