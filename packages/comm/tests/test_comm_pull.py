"""What every transport does while both sides live."""

import array
import threading

import pytest
from comm_tools import BLOCK_BYTES, PATIENCE, Transfer, block, buffers_for, identity, names_for, until

from octavo_comm import connect
from octavo_protocol import OctavoError


@pytest.mark.parametrize("count", [0, 1, 800])  # 800 go twice round the ring.
def test_blocks_arrive(holder, connection, count):
    transfer = Transfer(connection, count)
    assert transfer.outcome() == (count, None)
    assert holder.expect("finish", transfer.ticket)["code"] is None


@pytest.mark.parametrize("layers", [1, 1_500_001])
def test_blocks_far_smaller_or_larger_than_a_frame(start_peer, transport, layers):
    shape = {"layers": layers, "kv_heads": 1, "head_size": 1, "block_size": 1}
    me, count = identity(**shape), 65536 if layers == 1 else 3
    holder = start_peer("hold", transport=transport, **shape)
    with connect(holder.address, me, transport=transport) as connection:
        assert Transfer(connection, count, size=me.layout.block_bytes).outcome() == (count, None)


def test_blocks_arrive_while_later_ones_are_computed(holder, connection):
    transfer = Transfer(connection, 10, "wait:4")
    until(lambda: transfer.pull.received == 4)
    assert transfer.buffers[3] == block(transfer.names[3])
    assert not transfer.pull.wait(0.01)
    holder.tell(transfer.ticket)
    assert transfer.outcome() == (10, None)


@pytest.mark.parametrize("present", [0, 3])
def test_a_missing_block_leaves_the_prefix(holder, connection, present):
    transfer = Transfer(connection, 6, f"lack:{present}")
    assert transfer.outcome() == (present, None)
    assert transfer.buffers[present:] == buffers_for(6 - present)
    assert holder.expect("finish", transfer.ticket)["code"] is None


def test_progress_is_told_on_another_thread(connection):
    calls = []

    def note(pull):
        calls.append((pull.received, pull.done, threading.current_thread()))
        raise RuntimeError("a bug in a callback must not end the pull")

    assert Transfer(connection, 5, "serve:2", on_progress=note).outcome() == (5, None)
    until(lambda: len(calls) == 3)
    assert [call[:2] for call in calls] == [(2, False), (5, False), (5, True)]
    assert threading.current_thread() not in [call[2] for call in calls]


def test_a_waiting_pull_holds_up_no_other(holder, connection):
    waiting = [Transfer(connection, 2, "wait:1") for _ in range(12)]
    for transfer in waiting:
        holder.expect("waiting", transfer.ticket)
    assert [each.outcome() for each in [Transfer(connection, 50) for _ in range(6)]] == [(50, None)] * 6
    connection.release(waiting[0].ticket).result(PATIENCE)
    for transfer in waiting:
        holder.tell(transfer.ticket)
        assert transfer.outcome() == (2, None)


def test_cancel_wakes_the_source_and_keeps_the_prefix(holder, connection):
    transfer = Transfer(connection, 6, "wait:2")
    until(lambda: transfer.pull.received == 2)
    transfer.pull.cancel()
    assert transfer.outcome() == (2, "kv_transfer_failed")
    assert holder.expect("finish", transfer.ticket)["code"] == "unavailable"
    assert Transfer(connection, 3).outcome() == (3, None)


def test_cancel_at_any_moment_harms_no_later_pull(connection):
    for step in range(40):
        transfer = Transfer(connection, 20, "serve:5")
        transfer.pull.wait(step * 0.0003)
        transfer.pull.cancel()
        received, code = transfer.outcome()
        assert code == "kv_transfer_failed" or (received, code) == (20, None)
        after = Transfer(connection, 2)
        assert after.outcome() == (2, None)
        after.pull.cancel()
        assert after.pull.error is None


def test_a_deadline_ends_both_sides(holder, connection):
    connection.handshake(PATIENCE)
    transfer = Transfer(connection, 4, "wait:1", timeout=1.5)
    assert transfer.outcome() == (1, "deadline_exceeded")
    assert holder.expect("finish", transfer.ticket)["code"] in ("deadline_exceeded", "unavailable")


def test_a_flipped_bit_is_caught(connection):
    transfer = Transfer(connection, 6, "corrupt:2")
    assert transfer.outcome() == (2, "kv_transfer_failed")
    assert "checksum" in transfer.pull.error.message


def test_the_sources_refusal_reaches_the_puller(holder, connection):
    transfer = Transfer(connection, 4, "expire:2")
    assert transfer.outcome() == (2, "kv_transfer_failed")
    assert (transfer.pull.error.message, transfer.pull.error.param) == ("the lease has expired", "ticket")
    assert holder.expect("finish", transfer.ticket)["code"] == "kv_transfer_failed"


@pytest.mark.parametrize("bug", ["crash", "overcount"])
def test_a_bug_in_the_source_ends_one_pull(holder, connection, bug):
    transfer = Transfer(connection, 4, f"{bug}:1")
    assert transfer.outcome() == (1, "internal")
    assert "private" not in transfer.pull.error.message
    assert holder.expect("finish", transfer.ticket)["code"] == "internal"
    assert Transfer(connection, 3).outcome() == (3, None)


def test_a_failed_release_is_reported(connection):
    assert connection.release("crash").exception(PATIENCE).code == "internal"


def test_close_cancels_pulls_and_delivers_releases(holder, connection):
    transfer = Transfer(connection, 2, "wait:0")
    holder.expect("waiting", transfer.ticket)
    released = connection.release(transfer.ticket)
    connection.close()
    assert transfer.pull.done
    assert released.result(0) is None
    holder.expect("release", transfer.ticket)
    assert holder.expect("finish", transfer.ticket)["code"] == "unavailable"
    with pytest.raises(OctavoError, match="closed"):
        Transfer(connection, 1)


@pytest.mark.parametrize("script", ["serve:0", "corrupt:1"])
def test_buffers_are_let_go(connection, script):
    transfer = Transfer(connection, 3, script)
    transfer.outcome()
    for buffer in transfer.buffers:
        buffer.clear()  # Refused while anything has a view of it.
    assert not any(transfer.buffers)


def test_a_buffer_may_have_any_item_type(connection):
    names, floats = names_for(1), array.array("f", bytes(BLOCK_BYTES))
    assert connection.pull("serve:0:floats", names, [floats], timeout=PATIENCE).wait(PATIENCE)
    assert floats.tobytes() == block(names[0])


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("ticket", ""),
        ("ticket", "x" * 1025),
        ("ticket", "\ud800"),
        ("names", [b"short"]),
        ("names", ["x" * 32]),
        ("names", [bytes(32)] * 65537),
        ("buffers", []),
        ("buffers", [None]),
        ("buffers", [bytes(BLOCK_BYTES)]),
        ("buffers", [bytearray(BLOCK_BYTES + 1)]),
        ("buffers", [memoryview(bytearray(2 * BLOCK_BYTES))[::2]]),
        ("timeout", 0),
        ("timeout", 3601),
        ("timeout", float("nan")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_argument_is_named(connection, param, value):
    good = {"ticket": "serve:0:x", "names": names_for(1), "buffers": buffers_for(1), "timeout": 1}
    with pytest.raises(OctavoError) as caught:
        connection.pull(**good | {param: value})
    assert (caught.value.code, caught.value.param) == ("invalid_argument", param)
