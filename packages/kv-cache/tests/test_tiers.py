import random
import re
import resource
import signal
import time
from pathlib import Path

import pytest

from octavo_kv_cache import DiskTier, HostTier
from octavo_protocol import OctavoError

BLOCK = 4096
FILE = BLOCK + 60


def name(number):
    return bytes([number]) * 32


def data(number):
    return random.Random(number).randbytes(BLOCK)


def fill(tier, *numbers):
    for number in numbers:
        tier.write(name(number), memoryview(data(number)))


def held(tier, size=BLOCK):
    """The blocks that can be read, each of which must be right."""
    found, buffer = [], memoryview(bytearray(size))
    for number in range(10):
        if tier.read(name(number), buffer):
            assert buffer == data(number)
            found.append(number)
        assert (name(number) in tier) == (number in found)
    return found


def path(folder, number):
    return folder / f"{name(number).hex()}.kv"


@pytest.fixture
def disk(tmp_path):
    """Opens the folder as a restarted process would."""
    opened = []

    def reopen(blocks=3, block_bytes=BLOCK):
        for tier in opened:
            tier.close()
        opened.append(DiskTier(tmp_path, blocks * FILE, block_bytes))
        return opened[-1]

    yield reopen
    for tier in opened:
        tier.close()


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_the_least_recently_used_go_first(kind, disk):
    tier = HostTier(4 * BLOCK - 1, BLOCK) if kind == "host" else disk()
    fill(tier, 0, 1, 2, 2)
    tier.touch(name(0))
    tier.touch(name(9))
    fill(tier, 3)
    assert held(tier) == [0, 2, 3]
    tier.clear()
    assert held(tier) == []


def test_a_restart_keeps_the_blocks_and_their_order_within_a_new_budget(disk, tmp_path):
    (tmp_path / "notes.kv").write_text("not a block")
    tier = disk()
    fill(tier, 0, 1, 2)
    time.sleep(0.02)  # A file's time has a coarse clock.
    tier.touch(name(0))
    assert held(disk()) == [0, 1, 2]
    assert held(disk(blocks=1)) == [0]
    assert {file.name for file in tmp_path.iterdir()} == {"notes.kv", path(tmp_path, 0).name}
    assert path(tmp_path, 0).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: b"",
        lambda file: file[:30],
        lambda file: file[:-1],
        lambda file: file[:-512] + bytes(512),
        lambda file: file[:8] + b"\2" + file[9:],
        lambda file: file[:12] + name(0) + file[44:],
    ],
    ids=["empty", "torn header", "torn block", "zeroed sector", "next version", "other name"],
)
def test_a_bad_file_is_a_miss_and_is_written_anew(disk, tmp_path, damage):
    fill(disk(), 0, 1)
    path(tmp_path, 1).write_bytes(damage(path(tmp_path, 1).read_bytes()))
    tier = disk()
    assert held(tier) == [0]
    fill(tier, 1)
    assert held(tier) == [0, 1]


def test_a_block_of_another_size_or_a_deleted_one_is_a_miss(disk, tmp_path):
    fill(disk(), 0)
    assert held(disk(block_bytes=BLOCK // 2), BLOCK // 2) == []
    tier = disk()
    fill(tier, 1)
    path(tmp_path, 1).unlink()
    assert held(tier) == []


def test_a_full_disk_is_a_miss_and_leaves_no_stump(disk, tmp_path, caplog):
    tier = disk()
    fill(tier, 0)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK // 2, limits[1]))
    try:
        fill(tier, 1, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caplog.text.count("not being saved") == 1
    assert list(tmp_path.iterdir()) == [path(tmp_path, 0)]
    fill(tier, 3)
    assert held(tier) == [0, 3]


def test_what_cannot_work_is_refused(disk, tmp_path):
    disk()
    with pytest.raises(OctavoError, match="another engine uses it"):
        DiskTier(tmp_path, FILE, BLOCK)
    (tmp_path / "file").touch()
    with pytest.raises(OctavoError, match="cannot keep blocks in"):
        DiskTier(tmp_path / "file", FILE, BLOCK)
    with pytest.raises(OctavoError, match="host_cache_size is 100 bytes"):
        HostTier(100, BLOCK)


def test_the_readme_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S)[1]
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
