"""The measuring commands. Their arithmetic is checked against known delays and counts, never a speed."""

import asyncio
import contextlib
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from serving import write_tiny_model
from typer.testing import CliRunner

from octavo import OctavoError
from octavo.bench import load
from octavo.bench.demo import read_workload
from octavo.bench.roofline import Roofline
from octavo.cli import app
from octavo.models.config import read_config
from octavo_backend import Limits

MANUAL = (Path(__file__).parents[2] / "docs/bench.md").read_text()
RANDOM = ["--load-format", "random", "--threads", 1]


def octavo(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def report(*words):
    return json.loads(octavo(*words, "--json").stdout)


@contextlib.contextmanager
def scripted(*scripts):
    """Another maker's server. A script is a list of pauses and events; the last serves all later requests."""
    waiting = list(scripts)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            for step in waiting.pop(0) if len(waiting) > 1 else waiting[0]:
                if isinstance(step, float):
                    time.sleep(step)
                else:
                    self.wfile.write(f"data:{json.dumps(step)}\r\n\r\n".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def said(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def test_a_summary_of_known_times():
    quick = load.Timing(sent=0, arrivals=[0.1, 0.2, 0.5], ended=0.5, prompt_tokens=7, output_tokens=5)
    slow = load.Timing(sent=1, arrivals=[1.3, 1.9], ended=2, prompt_tokens=3, output_tokens=2)
    failed = load.Timing(sent=0, ended=4, error="no")
    summary = load.summarize([quick, slow, failed], max_tpot_ms=150)
    assert summary["ttft_ms"] == pytest.approx({"mean": 200, "p50": 200, "p90": 280, "p99": 298})
    assert [summary[name]["p50"] for name in ("tbt_ms", "tpot_ms")] == pytest.approx([300, 350])
    rates = [summary[name] for name in ("throughput_tps", "throughput_rps", "goodput_rps")]
    assert (rates, summary["errors"], summary["prompt_tokens"]) == ([7 / 4, 2 / 4, 1 / 4], 1, 10)


def test_a_rate_is_poisson_and_waits_for_no_answer(monkeypatch):
    now, sent = [0.0], []
    real_sleep = asyncio.sleep

    async def sleep(seconds):
        await real_sleep(0)
        now[0] += max(seconds, 0)

    async def send(_):
        sent.append(now[0])
        if len(sent) == 2000:
            everything_sent.set()
        await everything_sent.wait()

    everything_sent = asyncio.Event()
    monkeypatch.setattr(load, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(load.asyncio, "sleep", sleep)
    asyncio.run(load.at_rate(send, [None] * 2000, 50, random.Random(0)))
    gaps = [later - earlier for earlier, later in itertools.pairwise(sent)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.1)


def test_serve_counts_tokens_and_not_openings_and_tells_of_broken_streams():
    good = [said(role="assistant", content=""), 0.2, said(content="a"), said(content="b"), said("length")]
    with scripted(good, [said(content="cut")], [{"error": {"message": "no"}}], [["a list"]], good) as url:
        [run] = report("bench", "serve", url, "--chat", "--model", "m", "--num-prompts", 4)["runs"]
    assert (run["errors"], run["output_tokens"], run["prompt_tokens"]) == (3, 2, None)
    assert run["chunks_as_tokens"] and run["cached_tokens"] is None
    assert run["ttft_ms"]["p50"] >= 200 and "no finish_reason" in run["first_error"]


def test_serve_sweeps_a_real_server(tiny, tmp_path):
    lengths = ["--vocab-size", 256, "--prefix-len", 64, "--input-len", 20, "--output-len", 5]
    loads = ["--concurrency", 1, "--concurrency", 4, "--num-prompts", 8, "--max-ttft-ms", 0]
    runs = report("bench", "serve", tiny.url, *lengths, *loads, "--plot", tmp_path / "sweep.png")["runs"]
    assert [run["concurrency"] for run in runs] == [1, 4]
    for run in runs:
        assert (run["prompt_tokens"], run["cached_tokens"], run["output_tokens"]) == (8 * 84, 7 * 64, 8 * 5)
        assert run["goodput_rps"] == 0 < run["throughput_rps"]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_serve_reads_sharegpt(tiny, tmp_path):
    turns = [
        {"from": "system", "value": "s"},
        {"from": "human", "value": "é?"},
        {"from": "gpt", "value": "x" * 12},
    ]
    (file := tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}, {"id": 1}]), "utf-16")
    done = octavo("bench", "serve", f"{tiny.url}/v1/", "--sharegpt", file, "--rate", 100, "--num-prompts", 4)
    assert re.search(r"^prompt_tokens +12\n.*\noutput_tokens +12$", done.stdout, re.MULTILINE)
    assert "some repeat" in done.stderr


def test_serve_stops_at_once_if_it_is_refused(guarded):
    with pytest.raises(OctavoError, match=r"status 401.*--api-key"):
        octavo("bench", "serve", guarded.url)
    with pytest.raises(OctavoError, match="status 404"):
        octavo("bench", "serve", guarded.url, "--api-key", guarded.key, "--model", "other")


def test_the_limit_of_a_known_shape(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    roofline = Roofline(Limits(3e12, 6e14), read_config(tmp_path)[1], 2, 4096)
    layers, head = 6_979_321_856, 525_336_576  # Llama-3.1-8B's.
    assert roofline.seconds(1, 1, 128, 2, 2) == pytest.approx((2 * (layers + head) + 129 * 131072) / 3e12)
    attention = 32 * 4 * 4096 * 2048 * 2049 / 2
    assert roofline.seconds(9, 9, 2048, 1, 1) == pytest.approx(
        9 * (2 * (2048 * layers + head) + attention) / 6e14
    )


def test_latency_and_throughput_need_only_a_config(tmp_path, monkeypatch):
    for file in write_tiny_model(tmp_path).glob("tokenizer*"):
        file.unlink()
    lengths = ["--input-len", 20, "--output-len", 10]
    found = report("bench", "latency", tmp_path, *RANDOM, *lengths, "--batch-size", 2)
    assert list(found["figures"]) == ["ttft_ms", "tpot_ms", "latency_ms", "output_tps"]
    limits = {name: figure["limit"] for name, figure in found["figures"].items()}
    assert limits["latency_ms"] == pytest.approx(limits["ttft_ms"] + 9 * limits["tpot_ms"])
    assert all(0 < figure["share"] < 1 for figure in found["figures"].values())
    assert found["figures"]["output_tps"]["value"] * found["figures"]["latency_ms"]["value"] == pytest.approx(
        20_000
    )

    monkeypatch.setattr(
        "octavo_backend.Backend.measure_limits", lambda *_: Limits(1e9, 1e10)
    )  # To save time.
    table = octavo("bench", "throughput", tmp_path, *RANDOM, *lengths, "--num-prompts", 5).stdout
    assert "reads 1.0 GB/s" in table and re.search(
        r"^output_tps +[\d,.]+ +[\d,]+ +\d+%$", table, re.MULTILINE
    )


def test_demo_measures_the_manuals_workload(tmp_path):
    [workload] = re.findall(r"```yaml\n(.*?)```", MANUAL, re.S)
    (file := tmp_path / "workload.yaml").write_text(workload.replace("\n", "\r\n"), "utf-16")
    flags = ["--workload", file, "--speculate", "ngram", "--kv-token", "hush"]
    found = report("demo", write_tiny_model(tmp_path), *RANDOM, *flags)
    assert found["settings"]["speculate"] == "ngram" and "hush" not in str(found)
    chat, agents = found["parts"]
    assert (chat["kv_used_tokens"], chat["prefix_hit_rate"], agents["prefix_hit_rate"]) == (
        96,
        0,
        7 * 512 / (8 * 544),
    )
    total = found["total"]
    assert 512 < total["kv_used_tokens"] == total["kv_used_bytes"] / 512 < 2 * 544
    assert total["error_rate"] == 0 and 0 <= total["spec_accept_rate"] <= 1
    assert all(total[name] > 0 for name in ("ttft_ms", "tbt_ms", "tpot_ms", "throughput_tps", "peak_mem_mb"))


def test_the_default_workload_and_a_bad_one(tmp_path):
    parts = [tuple(part.model_dump(exclude={"prefix_len"}).values()) for part in read_workload(None).parts]
    assert parts == [("short", 128, 128, 5, 1), ("long", 200, 200, 3, 1), ("stress", 256, 256, 10, 10)]
    (file := tmp_path / "bad.yaml").write_text("parts: [{name: a, input_len: 1, output_len: 1, users: 2}]")
    with pytest.raises(OctavoError, match=r"parts\.0\.users"):
        read_workload(file)


def test_the_command_line_starts_without_the_heavy_imports():
    code = "import sys, octavo.cli, octavo.lang; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "fastapi", "aiohttp", "matplotlib", "lm_eval"} & {*loaded.split()}
