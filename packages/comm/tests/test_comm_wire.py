"""The bytes on the wire, seen through a bare gRPC channel, a relay and a plain socket."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgpack
import pytest
import xxhash
from comm_tools import BLOCK_BYTES, LAYOUT, PATIENCE, Relay, Transfer, block, identity

from octavo_comm import Options, connect

ME = {"weights_id": "weights-a", "numerics_id": "numerics-a", "layout": LAYOUT}
FETCH = {"identity": ME, "ticket": "serve:0:bare", "names": b"n" * 32, "timeout": 30.0}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def frame(*header, payload=b""):
    packed = msgpack.packb(header)
    return len(packed).to_bytes(4, "little") + packed + payload


def parse(data):
    end = 4 + int.from_bytes(data[:4], "little")
    return msgpack.unpackb(data[4:end]), data[end:]


def chunk(payload, **changes):
    fields = {"offset": 0, "size": len(payload), "checksum": xxhash.xxh3_64_intdigest(payload)}
    return frame(1, "chunk", fields | changes, payload=payload)


@pytest.fixture
def call(holder):
    with grpc.insecure_channel(holder.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield lambda method, data, timeout=PATIENCE: list(
            channel.unary_stream(f"/octavo.comm.Blocks/{method}")(data, timeout)
        )


@pytest.fixture
def fake_holder():
    """Answers every call with the frames in a list."""
    frames = []
    handler = grpc.unary_stream_rpc_method_handler(lambda *_: iter(frames))
    methods = grpc.method_handlers_generic_handler("octavo.comm.Blocks", {"Fetch": handler, "Hello": handler})
    server = grpc.server(ThreadPoolExecutor(1), [methods])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield address, frames
    server.stop(None).wait()


def test_the_frames_of_version_1(call):
    done = b"\x0f\x00\x00\x00\x93\x01\xa4done\x81\xa5error\xc0"
    assert call("Fetch", frame(1, "fetch", FETCH)) == [chunk(block(b"n" * 32)), done]
    assert call("Release", frame(1, "release", {"ticket": "bare"})) == [done]


@pytest.mark.parametrize("method", ["Hello", "Fetch", "Release"])
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff" * 64,
        b"\x00\x10\x00\x00" + b"\x91" * 4096,
        frame(),
        frame("1", "fetch", FETCH),
        frame(1, "unknown", {}),
        frame(1, "fetch", []),
        frame(1, "done", {}),
        frame(1, "fetch", FETCH | {"names": b"n" * 33}),
        frame(1, "fetch", FETCH | {"names": b"n" * 32 * 65537}),
        frame(1, "fetch", FETCH | {"timeout": float("nan")}),
        frame(1, "fetch", FETCH | {"identity": ME | {"layout": LAYOUT | {"layers": 0}}}),
    ],
    ids=len,
)
def test_a_malformed_request_is_refused(call, method, data):
    (reply,) = call(method, data)
    (_, kind, fields), _ = parse(reply)
    assert (kind, fields["error"]["code"]) == ("done", "kv_transfer_failed")


def test_a_call_needs_a_deadline(call):
    (reply,) = call("Fetch", frame(1, "fetch", FETCH), timeout=None)
    assert parse(reply)[0][2]["error"]["param"] == "timeout"


def test_an_oversized_request_is_refused(call):
    with pytest.raises(grpc.RpcError) as caught:
        call("Fetch", bytes(3 * 2**20))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        ([], "kv_transfer_failed"),
        ([b"garbage"], "kv_transfer_failed"),
        ([chunk(bytes(8))], "kv_transfer_failed"),
        ([chunk(bytes(BLOCK_BYTES), offset=8)], "kv_transfer_failed"),
        ([chunk(bytes(8), size=BLOCK_BYTES)], "kv_transfer_failed"),
        ([chunk(bytes(BLOCK_BYTES + 1))], "kv_transfer_failed"),
        ([chunk(bytes(8)), frame(1, "done", {})], "kv_transfer_failed"),
        ([chunk(bytes(3 * 2**20))], "resource_exhausted"),
    ],
)
def test_a_malformed_reply_gives_no_block(fake_holder, frames, code):
    address, replies = fake_holder
    replies += frames
    with connect(address, identity(), transport="grpc") as connection:
        assert Transfer(connection, 1).outcome() == (0, code)


def test_a_bit_flipped_on_the_link_is_caught(holder):
    with (
        Relay(holder.address, flip_at=3 * BLOCK_BYTES) as relay,
        connect(relay.address, identity(), transport="grpc") as connection,
    ):
        assert Transfer(connection, 6, "serve:2").outcome() == (2, "kv_transfer_failed")


def test_pulls_spread_over_channels(holder):
    with (
        Relay(holder.address) as relay,
        connect(relay.address, identity(), transport="grpc", options=Options(channels=3)) as connection,
    ):
        for transfer in [Transfer(connection, 1, "wait:0") for _ in range(5)]:
            holder.expect("waiting", transfer.ticket)
        assert relay.accepted == 3


@pytest.fixture
def offer(call):
    (welcome,) = call("Hello", frame(1, "hello", {"identity": ME}))
    return parse(welcome)[0][2]["offers"]["shm"]


@linux_only
def test_the_socket_needs_the_handshakes_secret(offer):
    for knock, answer in [(bytes(32), b""), (offer["knock"], offer["answer"])]:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(PATIENCE)
            sock.connect(offer["socket"])
            sock.sendall(knock)
            assert sock.recv(32) == answer


@linux_only
def test_a_socket_of_the_same_name_is_no_proof_of_one_host(offer, fake_holder):
    address, replies = fake_holder
    replies.append(frame(1, "welcome", {"offers": {"grpc": {}, "shm": offer}}))
    with connect(address, identity()) as connection:
        assert connection.handshake(PATIENCE) == "shm"
        replies[0] = frame(1, "welcome", {"offers": {"grpc": {}, "shm": offer | {"answer": bytes(32)}}})
        assert connection.handshake(PATIENCE) == "grpc"
