"""How long a stream is held up while another client sends a request that is costly to read.

Needs httpx and psutil.
"""

import itertools
import json
import threading
import time

from http_server import tiny_server

SIZE = 8_000_000
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
WIDE_SCHEMA = {"properties": {f"key{n}": {"type": "string", "maxLength": 1000 + n} for n in range(2000)}}
REQUESTS = {
    "a small request": (CHAT, {"messages": HI}),
    "8 MB of text": ("/v1/completions", {"prompt": "many words " * (SIZE // 11)}),
    "1,000,000 token ids": ("/v1/completions", {"prompt": [1] * 1_000_000}),
    "500,000 empty objects": (CHAT, {"messages": [{}] * 500_000}),
    "8 MB of empty objects": (CHAT, {"messages": [{}] * (SIZE // 3)}),
    "16,384 messages": (CHAT, {"messages": HI * 16384}),
    "a schema of 2,000 keys": (CHAT, {"messages": HI, "structured_outputs": {"json": WIDE_SCHEMA}}),
}


def longest_gap(server, path, data):
    """Also returns the request's status and seconds."""
    arrivals, done = [], threading.Event()

    def listen():
        body = {"prompt": "Hi", "max_tokens": 32000, "logit_bias": {"64": 100}, "stream": True}
        while not done.is_set():
            with server.http.stream("POST", "/v1/completions", json=body) as response:
                for _ in itertools.takewhile(lambda _: not done.is_set(), response.iter_raw()):
                    arrivals.append(time.perf_counter())

    listener = threading.Thread(target=listen)
    listener.start()
    time.sleep(0.3)
    start = time.perf_counter()
    status = server.http.post(path, content=data).status_code
    seconds = time.perf_counter() - start
    time.sleep(0.3)
    done.set()
    listener.join()
    return max(after - before for before, after in itertools.pairwise(arrivals)), status, seconds


def main():
    with tiny_server() as server:
        print(f"{'beside':26}{'longest gap':>12}{'status':>8}{'took':>10}")
        for name, (path, body) in REQUESTS.items():
            data = json.dumps(body | {"max_tokens": 1}, separators=(",", ":")).encode()
            gap, status, seconds = longest_gap(server, path, data)
            print(f"{name:26}{gap * 1000:9.0f} ms{status:8}{seconds:8.2f} s", flush=True)


if __name__ == "__main__":
    main()
