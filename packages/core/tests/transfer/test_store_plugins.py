"""A scheduler and a KV store from outside, found by their entry points."""

import re
import sys
from pathlib import Path

import pytest
from transfer_tools import engine, prompt, request, run

from octavo.api.streams import Events
from octavo_protocol import End

MANUAL = Path(__file__).parents[4] / "docs/plugins.md"
STORE = """
from octavo_kv_cache import BlockPool, HostTier

class Store(BlockPool):
    octavo_interface = 1

    @classmethod
    def own_tiers(cls, layout):
        return [HostTier(1 << 20, layout.block_bytes)]
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    policy = re.findall(r"```python\n(class ShortestFirst.*?)```", MANUAL.read_text(), re.S)[0]
    (tmp_path / "outside.py").write_text(STORE + policy)
    (info := tmp_path / "outside-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[octavo.schedulers]\nshortest = outside:ShortestFirst\n[octavo.kv_stores]\nown = outside:Store\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("outside", None)


def test_the_manuals_scheduler_runs_the_shortest_first(tiny_llama):
    with engine(tiny_llama, scheduler="shortest", max_running=1) as frontend:
        requests = [request(frontend, prompt(length, length)) for length in (50, 10, 30)]
        with Events(frontend, requests) as events:
            assert [at for at, event in events if isinstance(event, End)] == [1, 2, 0]


def test_a_stores_own_tier_gives_evicted_blocks_back(tiny_llama):
    with engine(tiny_llama, blocks=8, kv_store="own") as frontend:
        first, _, again = (run(frontend, prompt(seed, 100)) for seed in (1, 2, 1))
        assert again[0] == first[0] and frontend.stats.kv_tier_blocks_read
