import sys

import pytest
from comm_tools import Peer, identity

from octavo_comm import connect


@pytest.fixture(scope="session", params=["grpc", "shm"])
def transport(request):
    if request.param == "shm" and sys.platform != "linux":
        pytest.skip("shared memory needs Linux")
    return request.param


@pytest.fixture(scope="session")
def holder():
    """Serves both transports."""
    peer = Peer("hold", transport="auto")
    yield peer
    peer.kill()


@pytest.fixture
def connection(holder, transport):
    with connect(holder.address, identity(), transport=transport) as connection:
        yield connection


@pytest.fixture
def start_peer():
    peers = []

    def start(role, **arguments):
        peers.append(Peer(role, **arguments))
        return peers[-1]

    yield start
    for peer in peers:
        peer.kill()
