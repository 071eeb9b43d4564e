"""Who may talk to whom, and over what."""

import shutil
import subprocess
import sys
import tempfile

import pytest
from comm_tools import PATIENCE, Relay, Transfer, block, identity

from octavo_comm import Options, connect
from octavo_protocol import OctavoError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def refusal(address, transport, me=None, **options):
    """The error of a handshake, which a pull must get too."""
    me = me or identity()
    with connect(address, me, transport=transport, options=Options(**options)) as connection:
        with pytest.raises(OctavoError) as caught:
            connection.handshake(PATIENCE)
        transfer = Transfer(connection, 1, size=me.layout.block_bytes)
        assert transfer.outcome() == (0, caught.value.code)
        assert transfer.pull.error.param == caught.value.param
        return caught.value


def works(address, transport, **options):
    with connect(address, identity(), transport=transport, options=Options(**options)) as connection:
        assert Transfer(connection, 3).outcome() == (3, None)
        return connection.handshake(PATIENCE)


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("weights_id", "weights-b"),
        ("numerics_id", "numerics-b"),
        ("layout.layers", 4),
        ("layout.kv_heads", 1),
        ("layout.head_size", 32),
        ("layout.block_size", 32),
        ("layout.dtype", "float16"),
    ],
)
def test_a_mismatch_is_refused_by_name(holder, transport, param, value):
    error = refusal(holder.address, transport, identity(**{param.removeprefix("layout."): value}))
    assert (error.code, error.param) == ("invalid_argument", param)
    assert f"{value!r} on the puller" in error.message


def test_another_version_is_refused(start_peer, transport):
    error = refusal(start_peer("hold", transport=transport, version=2).address, transport)
    assert (error.code, error.param) == ("not_implemented", "version")
    assert "version 2; this side speaks 1" in error.message


def test_the_token_guards_every_call(start_peer, transport):
    holder = start_peer("hold", transport=transport, options={"token": "sésame"})
    for token in (None, "sesame"):
        assert refusal(holder.address, transport, token=token).param == "token"
    with connect(holder.address, identity(), transport=transport) as connection:
        assert connection.release("any").exception(PATIENCE).param == "token"
    assert len(holder.events) == 1
    assert works(holder.address, transport, token="sésame") == transport


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    pems = {}
    for name in ("ours", "theirs"):
        cert, key = folder / f"{name}.crt", folder / f"{name}.key"
        subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
        pems[name] = {"tls_cert": cert, "tls_key": key}
    return pems


def test_tls(start_peer, transport, pems):
    address = start_peer("hold", transport=transport, options=pems["ours"]).address
    assert works(address, transport, tls_ca=pems["ours"]["tls_cert"]) == transport
    assert refusal(address, transport).code == "unavailable"
    assert refusal(address, transport, tls_ca=pems["theirs"]["tls_cert"]).code == "unavailable"


def test_mutual_tls(start_peer, transport, pems):
    trust = {"tls_ca": pems["ours"]["tls_cert"]}
    address = start_peer("hold", transport=transport, options=pems["ours"] | trust).address
    assert works(address, transport, **trust, **pems["ours"]) == transport
    assert refusal(address, transport, **trust).code == "unavailable"
    assert refusal(address, transport, **trust, **pems["theirs"]).code == "unavailable"


def test_bad_tls_settings_are_named(pems):
    mixed = pems["ours"] | {"tls_key": pems["theirs"]["tls_key"]}
    for options, param in [(mixed, "tls_cert"), ({"tls_ca": __file__}, "tls_ca"), (pems["ours"], "tls_ca")]:
        with pytest.raises(OctavoError) as caught:
            connect("127.0.0.1:1", identity(), options=Options(**options))
        assert (caught.value.code, caught.value.param) == ("invalid_argument", param)


def test_proxy_variables_are_ignored(holder, start_peer, transport, monkeypatch):
    with Relay(holder.address) as proxy:
        for name in ("grpc_proxy", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://{proxy.address}")
        for name in ("no_grpc_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        puller = start_peer("pull", transport=transport, address=holder.address, ticket="serve:0:x", count=1)
        puller.tell("go")
        puller.expect("progress")
        assert proxy.accepted == 0


@pytest.mark.parametrize(
    ("choice", "over_tcp"), [pytest.param("auto", False, marks=linux_only), ("grpc", True)]
)
def test_auto_keeps_blocks_off_the_network(holder, choice, over_tcp):
    with Relay(holder.address) as relay, connect(relay.address, identity(), transport=choice) as connection:
        transfer = Transfer(connection, 1)
        assert transfer.outcome() == (1, None)
        assert (block(transfer.names[0])[:64] in relay.replies) == over_tcp


@linux_only
def test_a_loopback_address_is_no_proof_of_one_host(start_peer):
    isolate = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket.
        start_peer("hold", prefix=isolate, transport="auto", tunnel=f"{folder}/tunnel")
        with Relay(f"{folder}/tunnel") as relay:
            assert works(relay.address, "auto") == "grpc"
            error = refusal(relay.address, "shm")
            assert (error.code, error.param) == ("unavailable", "transport")


@linux_only
def test_a_holder_serves_only_its_transport(start_peer, transport):
    address = start_peer("hold", transport=transport).address
    assert works(address, "auto") == transport
    error = refusal(address, "shm" if transport == "grpc" else "grpc")
    assert (error.code, error.param) == ("not_implemented", "transport")
