"""A group of ranks, each a thread with a backend of its own."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, distributed

from octavo_backend.conformance.check import Check
from octavo_backend.conformance.rig import Rig, expect_equal
from octavo_backend.group import Meeting
from octavo_protocol import ErrorCode, OctavoError

_ROWS, _WIDTH = 33, 37


def _rank(rig: Rig, meeting: Meeting) -> Tensor:
    group, rank, size = rig.backend.group(meeting), meeting.rank, meeting.size
    parts = [rig.activations(_ROWS, _WIDTH) for _ in range(size)]
    own, buffer = parts[rank], parts[rank].clone()
    # All the exchanges come before any comparison, or a rank that failed would leave the others waiting.
    with group.alone():
        unmet = group.sum(own).clone()
    whole = group.sum(own).clone()
    side_by_side = group.sum(own, rank * _WIDTH, size * _WIDTH).clone()
    replay = rig.replayed(group.sum, buffer)
    fewer = [replay(rows)[:rows].clone() for rows in (1, 9, 16)]
    sent, received = own.clone(), torch.zeros_like(own)
    if rank == 0:
        group.send(sent, 1)
        sent.zero_()
    elif rank == 1:
        group.receive(received, 0)
    group.sum(own)

    rig.expect_close(whole, torch.stack(parts).float().sum(0), "the sum")
    expect_equal(unmet, torch.zeros_like(own), "the sum of a rank that is alone")
    expect_equal(side_by_side, torch.cat(parts, 1), "the sum of parts in columns of their own")
    for got in fewer:
        rig.expect_same(got, whole[: len(got)], f"the sum of {len(got)} rows in a replay")
    if rank == 1:
        expect_equal(received, parts[0], "what rank 0 sent")
    return whole


def group(rig: Rig, size: int) -> None:
    if rig.backend.visible_devices:
        raise OctavoError(ErrorCode.NOT_IMPLEMENTED, "not checked: each of its ranks needs a device.")
    store, rigs = distributed.HashStore(), [rig.restarted(type(rig.backend)(1)) for _ in range(size)]  # type: ignore[attr-defined]
    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(
            _rank, rigs, (Meeting(store, at, size, "127.0.0.1", 60) for at in range(size))
        )
    for other in others:
        expect_equal(other, first, "one rank's sum, against another's")


CHECKS = [Check("group", group, [(2,), (3,)], optional=True)]
