"""A Ray cluster of two nodes, each in a network namespace. `nox -s ray` runs it."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from fleet_tools import Process, answer_of, wait_for

EXACT = {"prompt": "ranks " * 40, "max_tokens": 24, "seed": 7, "logprobs": 1, "return_token_ids": True}
CLIENT = """import httpx, sys
print(httpx.post(sys.argv[1] + "/v1/completions", content=sys.argv[2], timeout=300, trust_env=False).text)"""
RAY = Path(sys.executable).with_name("ray")
ADDRESS = "10.0.0.1:6379"


@pytest.fixture
def cluster(two_hosts, monkeypatch):
    """Each node's command prefix. A node has one CPU, so two ranks must be on both."""
    monkeypatch.setenv("RAY_ADDRESS", ADDRESS)
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    roles = ["--head", "--include-dashboard=false"], ["--address", ADDRESS]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        roles[0].append(f"--temp-dir={folder}")
        for at, (host, role) in enumerate(zip(two_hosts, roles, strict=True), 1):
            sizes = ["--num-cpus=1", "--object-store-memory=100000000", f"--node-ip-address=10.0.0.{at}"]
            log = stack.enter_context(Path(folder, f"node-{at}.log").open("w"))
            command = [*host, RAY, "start", "--block", *role, *sizes]
            node = stack.enter_context(
                subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"PYTHONUNBUFFERED": "1"})
            )
            stack.callback(end_family, node.pid)
            wait_for(partial(has_started, node, Path(log.name)), 300)
        yield two_hosts


def has_started(node, log):
    assert node.poll() is None, log.read_text()
    return "Ray runtime started" in log.read_text()


def end_family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)


def complete(host, server, **body):
    return subprocess.Popen(
        [*host, sys.executable, "-c", CLIENT, server.url, json.dumps(body)], stdout=subprocess.PIPE
    )


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("setting", ["--pipeline-parallel", "--tensor-parallel"])
def test_one_model_on_two_nodes_until_one_is_lost(serve_words, cluster, setting):
    near, far = cluster
    with Process(*serve_words, setting, 2, "--rank-timeout", 60) as on_one_host:
        expected = answer_of(on_one_host.ready().post("/v1/completions", **EXACT))
    with Process(*serve_words, setting, 2, "--launcher", "ray", prefix=near) as server:
        server.ready()
        assert len(set(re.findall(r"Rank \d, on (10\.0\.0\.\d)", server.log))) == 2
        assert answer_of(json.loads(complete(near, server, **EXACT).communicate()[0])) == expected

        endless = complete(near, server, prompt="on", max_tokens=4000, n=64, ignore_eos=True)
        time.sleep(3)
        subprocess.run([*far, "ip", "link", "set", "dev", "far", "down"], check=True)
        said = json.loads(endless.communicate(timeout=60)[0])["error"]["message"]
        found = re.match(r"rank \d \(process (\d+) on 10\.0\.0\.2\) was silent for 10 s", said)
        assert found, said
        assert server.process.wait(60) == 1
        wait_for(lambda: is_gone(int(found[1])), 200)


def test_the_manuals_job_runs_on_both_nodes(cluster, serve_words, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/parallel.md").read_text()
    (script,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    script = re.sub(r'"HuggingFaceTB/[^"]*"', repr(str(serve_words[1])), script)
    script = script.replace('"threads": 1', '"threads": 1, "load_format": "random"').replace(
        "num_cpus=1", "num_cpus=0.75"
    )
    subprocess.run([*cluster[0], sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=400)
