"""What every transport does when a side dies, freezes, restarts or is full."""

import os
import signal
import sys
from pathlib import Path

import pytest
from comm_tools import BLOCK_BYTES, PATIENCE, Transfer, identity, until

from octavo_comm import connect

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def held_by(pid):
    """A process's descriptors and rings."""
    rings = Path(f"/proc/{pid}/maps").read_text().count("memfd:octavo-kv")
    return len(list(Path(f"/proc/{pid}/fd").iterdir())), rings


def test_a_killed_holder_and_its_successors(start_peer, transport):
    holder = start_peer("hold", transport=transport)
    with connect(holder.address, identity(), transport=transport) as connection:
        transfer = Transfer(connection, 5, "wait:3")
        until(lambda: transfer.pull.received == 3)
        assert Transfer(connection, 1).outcome() == (1, None)  # Leaves an idle connection to go stale.
        holder.kill()
        assert transfer.outcome() == (3, "unavailable")
        assert Transfer(connection, 1).outcome() == (0, "unavailable")
        assert connection.release("any").exception(PATIENCE).code == "unavailable"

        def first_answer():
            outcome = Transfer(connection, 2).outcome()
            return outcome[1] != "unavailable" and outcome

        stranger = start_peer("hold", transport=transport, address=holder.address, weights_id="other")
        assert until(first_answer) == (0, "invalid_argument")
        stranger.kill()
        start_peer("hold", transport=transport, address=holder.address)
        assert until(first_answer) == (2, None)


def test_a_frozen_holder_blocks_no_call(start_peer, transport):
    holder = start_peer("hold", transport=transport)
    with connect(holder.address, identity(), transport=transport) as warm:
        assert Transfer(warm, 1).outcome() == (1, None)
        holder.process.send_signal(signal.SIGSTOP)
        os.waitpid(holder.process.pid, os.WUNTRACED)
        with connect(holder.address, identity(), transport=transport) as cold:
            for connection in (warm, cold):
                late, cancelled = Transfer(connection, 1, timeout=0.3), Transfer(connection, 1, timeout=3600)
                released = connection.release("any", timeout=0.3)
                assert late.outcome() == (0, "deadline_exceeded")
                assert released.exception(PATIENCE).code == "deadline_exceeded"
                cancelled.pull.cancel()
                assert cancelled.outcome() == (0, "kv_transfer_failed")


@pytest.mark.parametrize("script", ["wait:1", "serve:0"])
def test_the_source_learns_of_a_killed_puller(holder, start_peer, transport, script):
    ticket = f"{script}:killed-{transport}"
    puller = start_peer("pull", transport=transport, address=holder.address, ticket=ticket, count=2000)
    puller.tell("go")
    puller.expect("progress")
    puller.kill()
    assert holder.expect("finish", ticket)["code"] == "unavailable"


def test_a_frozen_puller_holds_the_source_back_until_the_deadline(holder, start_peer, transport):
    ticket = f"serve:0:frozen-{transport}"
    puller = start_peer(
        "pull", transport=transport, address=holder.address, ticket=ticket, count=2000, timeout=5
    )
    puller.tell("go")
    puller.expect("progress")
    puller.process.send_signal(signal.SIGSTOP)
    finish = holder.expect("finish", ticket)
    assert finish["code"] == "deadline_exceeded"
    assert finish["read"] * BLOCK_BYTES <= 12 * 2**20


def test_a_full_holder_refuses_and_recovers(start_peer, transport):
    holder = start_peer("hold", transport=transport, options={"max_pulls": 1})
    with connect(holder.address, identity(), transport=transport) as connection:
        first = Transfer(connection, 1, "wait:0")
        holder.expect("waiting", first.ticket)
        assert Transfer(connection, 1).outcome() == (0, "resource_exhausted")
        connection.release("any").result(PATIENCE)
        holder.tell(first.ticket)
        assert first.outcome() == (1, None)
        assert Transfer(connection, 1).outcome() == (1, None)


def test_closing_a_listener_finishes_its_pulls_first(start_peer, transport):
    holder = start_peer("hold", transport=transport)
    with connect(holder.address, identity(), transport=transport) as connection:
        transfer = Transfer(connection, 2, "wait:1")
        until(lambda: transfer.pull.received == 1)
        holder.process.stdin.close()
        assert transfer.outcome() == (1, "unavailable")
        holder.expect("closed")
        assert [event["event"] for event in holder.events[-2:]] == ["finish", "closed"]
        assert holder.process.wait(PATIENCE) == 0


@linux_only
def test_nothing_piles_up(start_peer, transport):
    holder = start_peer("hold", transport=transport)

    def churn():
        with connect(holder.address, identity(), transport=transport) as connection:
            for script in ["serve:0", "corrupt:1", "expire:1", "lack:1", "wait:1"] * 4:
                transfer = Transfer(connection, 3, script)
                until(lambda pull=transfer.pull: pull.received)
                if script.startswith("wait"):
                    transfer.pull.cancel()
                transfer.outcome()

    churn()
    before = {pid: held_by(pid)[0] for pid in (os.getpid(), holder.process.pid)}
    churn()
    for pid, descriptors in before.items():
        until(lambda pid=pid, limit=descriptors: held_by(pid)[0] <= limit and held_by(pid)[1] == 0)


@linux_only
def test_sigkill_leaves_no_shared_memory(start_peer):
    holder = start_peer("hold", transport="shm")
    puller = start_peer("pull", transport="shm", address=holder.address, ticket="wait:1:x", count=2)
    puller.tell("go")
    puller.expect("progress")
    for peer in (holder, puller):
        maps = Path(f"/proc/{peer.process.pid}/maps").read_text().splitlines()
        shared = [line for line in maps if line.split()[1] in ("rw-s", "r--s") and "gconv" not in line]
        # Memory with no name in any file system cannot outlive those who have it.
        assert shared
        assert all(line.endswith("/memfd:octavo-kv (deleted)") for line in shared)
        peer.kill()
    assert not list(Path("/dev/shm").glob("*octavo*"))
