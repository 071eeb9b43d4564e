"""Other shapes than the usual fleet: replicas under one command, and two network namespaces."""

import contextlib
import json
import secrets
import signal
import subprocess
import sys

import psutil
from fleet_tools import Process, answer_of, wait_for

EXACT = {"max_tokens": 24, "seed": 7, "logprobs": 1, "return_token_ids": True, "ignore_eos": True}
CLIENT = """import httpx, sys
print(httpx.post(sys.argv[1] + "/v1/completions", content=sys.argv[2], timeout=120, trust_env=False).text)"""


def replicas_of(server):
    return psutil.Process(server.process.pid).children()


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_replicas_share_the_work_and_come_back_with_their_disk_cache(serve_words, tmp_path):
    with Process(*serve_words, "--data-parallel", 2, "--disk-cache", tmp_path, "--api-key", "key") as server:
        assert server.ready().request("GET", "/v1/models").status_code == 401
        server.http.headers["x-api-key"] = "key"
        bodies = [EXACT | {"prompt": secrets.token_hex(160) + "!"} for _ in range(2)]
        answers = [answer_of(server.post("/v1/completions", **body)) for body in bodies]
        for body in reversed(bodies):
            assert server.post("/v1/completions", **body)["usage"]["prompt_tokens_details"]["cached_tokens"]
        server.wait_until_empty()
        assert [len(list(folder.iterdir())) for folder in tmp_path.iterdir()] == [21, 21]

        first, second = replicas_of(server)
        first.kill()
        server.wait_for_log("is started again")
        server.wait_for_workers(2)
        second.suspend()  # So that only the new one can answer.
        server.wait_for_workers(1)
        again = [server.post("/v1/completions", **body) for body in bodies]
        second.resume()
        assert list(map(answer_of, again)) == answers
        assert sorted(done["usage"]["prompt_tokens_details"]["cached_tokens"] for done in again) == [0, 320]

        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, family)), 30)


def test_a_replica_that_cannot_load_ends_the_command(tmp_path):
    with Process("serve", tmp_path, "--data-parallel", 2) as server:
        assert server.process.wait(120) == 1
        assert "has no config.json" in server.log
        assert "Traceback" not in server.log


def test_a_split_across_network_namespaces(serve_words, two_hosts, running_split):
    near, far = two_hosts
    token = ("--kv-token", "secret")
    lends = ("--role", "prefill", "--host", "10.0.0.2", "--kv-host", "0.0.0.0")
    with (
        Process(*serve_words, *token, *lends, prefix=far) as prefill,
        Process(*serve_words, *token, "--role", "decode", prefix=near) as decode,
        Process(
            "route", *token, "--prefill", prefill.ready().url, "--decode", decode.ready().url, prefix=near
        ) as router,
    ):
        body = EXACT | {"prompt": secrets.token_hex(500)}
        client = [*near, sys.executable, "-c", CLIENT, router.ready().url, json.dumps(body)]
        done = json.loads(subprocess.check_output(client))
        assert answer_of(done) == answer_of(running_split.single.post("/v1/completions", **body))
        assert done["usage"]["prompt_tokens_details"]["cached_tokens"] == 992
        assert "its blocks come over gRPC" in decode.log
