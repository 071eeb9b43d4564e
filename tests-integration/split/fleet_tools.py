"""Real workers and routers for tests and benchmarks."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

sys.path.append(str(Path(__file__).parents[1] / "server"))

from serving import wait_for, write_tiny_model

__all__ = ["Process", "answer_of", "wait_for", "write_model"]


def write_model(folder):
    """A token a byte, and enough layers and heads that a misplaced block changes the answer."""
    path = write_tiny_model(folder) / "config.json"
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128}
    path.write_text(json.dumps(json.loads(path.read_text()) | shape | {"dtype": "bfloat16"}))
    return folder


class Process:
    """`octavo serve` or `octavo route` in a process group of its own, under the command `prefix`."""

    def __init__(self, *words, prefix=()):
        self._command = [*prefix, sys.executable, "-m", "octavo", *map(str, words), "--port", "0"]
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self.http = httpx.Client(timeout=120, trust_env=False)
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.http.close()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return self.wait_for_log(r"to serve at (\S+)")[1]

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def ready(self):
        self.wait_for_log("Serving .* at http")
        return self

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
        self.process.wait()

    def wait_for_log(self, pattern):
        def find():
            found = re.search(pattern, self.log)
            assert found or self.process.poll() is None, self.log
            return found

        return wait_for(find, 300)

    def request(self, method, path, **options):
        return self.http.request(method, self.url + path, **options)

    def post(self, path, **body):
        response = self.request("POST", path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The data of each event as it comes: JSON, or the text [DONE]."""
        with self.http.stream("POST", self.url + path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: "):
                    yield line[6:] if line == "data: [DONE]" else json.loads(line[6:])

    def metric(self, name):
        """Summed over its labels."""
        found = re.findall(rf"^octavo_{name}(?:{{.*}})? (\S+)$", self.request("GET", "/metrics").text, re.M)
        assert found, name
        return sum(map(float, found))

    def wait_until_empty(self):
        names = ("requests_running", "requests_waiting", "kv_blocks_used")
        wait_for(lambda: all(self.metric(name) == 0 for name in names), 30)

    def wait_for_workers(self, count):
        wait_for(lambda: self.metric("router_worker_ready") == count, 120)


def answer_of(completion):
    return [(c["text"], c["token_ids"], c["logprobs"]["token_logprobs"]) for c in completion["choices"]]
