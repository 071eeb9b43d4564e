"""Files and batches through the SDK, and the same job from the command line."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from serving import wait_for, write_tiny_model

from octavo.jobs.lines import parse_line, read_texts
from octavo.jobs.results import Results

MANUAL = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture
def client(tiny, openai_for):
    return openai_for(tiny)


def jsonl(bodies, url=COMPLETIONS):
    lines = [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n, body in enumerate(bodies)
    ]
    return "".join(json.dumps(line) + "\n" for line in lines)


def start(client, content, url=COMPLETIONS):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


def ended(client, batch):
    wait_for(
        lambda: client.batches.retrieve(batch.id).status in ("completed", "failed", "cancelled", "expired")
    )
    return client.batches.retrieve(batch.id)


def rows(client, file_id):
    return [json.loads(row) for row in client.files.content(file_id).text.splitlines()]


def seeded(count, tokens):
    fixed = {"max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
    return [{"prompt": f"line {n}", "seed": n, **fixed} for n in range(count)]


LONG_JOB = seeded(599, 8) + seeded(1, 5000)
"""Its last line keeps it open for long after the others."""


def test_a_batch_answers_as_the_route_does_and_lists_its_bad_lines(tiny, client):
    bodies = seeded(5, 6)
    bad = [{"prompt": ""}, {"prompt": "a", "stream": True}, {"prompt": "a", "model": "other"}]
    content = jsonl(bodies + bad) + "\nnot JSON\n" + jsonl([{"messages": []}], "/v1/chat/completions")
    batch = ended(client, start(client, content.replace("\n", "\r\n").encode("utf-16")))
    assert batch.status == "completed"
    assert batch.request_counts.model_dump() == {"total": 10, "completed": 5, "failed": 5}
    answers = rows(client, batch.output_file_id)
    assert [row["custom_id"] for row in answers] == ["r0", "r1", "r2", "r3", "r4"]
    for row, body in zip(answers, bodies, strict=True):
        assert row["response"]["body"]["choices"] == tiny.post(COMPLETIONS, **body)["choices"]
    faults = [(row["line"], row["error"]["param"]) for row in rows(client, batch.error_file_id)]
    assert faults == [(6, "prompt"), (7, "stream"), (8, "model"), (10, None), (11, "url")]


def test_files_are_listed_read_and_deleted(client):
    large = b"x" * (9 << 20)  # Over the limit on other bodies.
    files = [client.files.create(file=("../é.jsonl", data), purpose="batch") for data in (large, b"2", b"3")]
    assert (files[0].bytes, files[0].filename) == (len(large), "../é.jsonl")
    assert client.files.content(files[0].id).content == large
    assert list(client.files.list(limit=2, purpose="batch"))[:3] == files[::-1]
    assert list(client.files.list(after=files[0].id, order="asc")) == files[1:]
    for file in client.files.list(limit=1):
        assert client.files.delete(file.id).deleted
    assert not client.files.list().data
    with pytest.raises(openai.NotFoundError):
        client.files.content(files[0].id)


def test_refusals(tiny, client):
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.files.create(file=b"a", purpose="vision")
    with pytest.raises(openai.BadRequestError, match="expires_after"):
        client.files.create(
            file=b"a", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
        )
    with pytest.raises(openai.BadRequestError, match="endpoint must be"):
        start(client, b"a", "/v1/moderations")
    unload = jsonl([{"lora_name": "a"}], "/v1/unload_lora_adapter").encode()
    [row] = rows(client, ended(client, start(client, unload)).error_file_id)
    assert "url must be one of" in row["error"]["message"]
    with pytest.raises(openai.NotFoundError):
        client.batches.create(input_file_id="../lock", endpoint=COMPLETIONS, completion_window="24h")
    for media_type in ("application/json", "multipart/form-data", "multipart/form-data; boundary=b"):
        assert (
            tiny.http.post("/v1/files", content=b"{}", headers={"content-type": media_type}).status_code
            == 400
        )
    with tiny.connect() as connection:
        head = "POST /v1/files HTTP/1.1\r\nhost: localhost\r\ncontent-type: multipart/form-data; boundary=b"
        connection.sendall(f"{head}\r\ncontent-length: {1 << 30}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    empty = ended(client, start(client, b"\n"))
    assert empty.status == "failed" and "has 0 requests" in empty.errors.data[0].message


def test_a_request_overtakes_a_batch_and_cancelling_frees_the_engine(tiny, client):
    first, second = (start(client, jsonl([ENDLESS] * 200).encode()) for _ in range(2))
    wait_for(lambda: tiny.metric("requests_running") == 128)
    tiny.post(COMPLETIONS, prompt="me first", max_tokens=2)
    assert client.batches.retrieve(first.id).request_counts.completed == 0
    with pytest.raises(openai.ConflictError):
        client.files.delete(first.input_file_id)
    for batch in (second, first):
        assert client.batches.cancel(batch.id).status == "cancelling"
        assert ended(client, batch).status == "cancelled"
    tiny.wait_until_idle()


def test_lines_of_many_answers_leave_room_for_others(tiny, client):
    batch = start(client, jsonl([ENDLESS | {"n": 64}] * 100).encode())
    wait_for(lambda: tiny.metric("requests_running") == 128)
    assert tiny.metric("requests_waiting") == 0
    client.batches.cancel(batch.id)
    assert ended(client, batch).status == "cancelled"
    tiny.wait_until_idle()


def test_a_full_disk_loses_no_row(tiny, client, batch_store):
    first = start(client, jsonl([ENDLESS]).encode())
    batch = start(client, jsonl(seeded(3, 2)).encode())
    (batch_store / f"file-{batch.id.removeprefix('batch_')}-output.data.draft").symlink_to("/dev/full")
    client.batches.cancel(first.id)
    assert ended(client, batch).errors.data[0].code == "disk_full"
    assert len((batch_store / f"{batch.id}.data").read_text().splitlines()) == 3
    assert json.loads((batch_store / f"{batch.id}.json").read_text())["record"]["status"] == "finalizing"


def test_batches_go_on_after_a_crash(tiny, client, batch_store, start_tiny, openai_for, tmp_path):
    jobs = (LONG_JOB, seeded(2, 1), seeded(2, 1))
    batch, late, given_up = (start(client, jsonl(bodies).encode()) for bodies in jobs)
    wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    tiny.process.send_signal(signal.SIGSTOP)
    try:
        store = shutil.copytree(batch_store, tmp_path / "store")  # What a kill would leave.
    finally:
        tiny.process.send_signal(signal.SIGCONT)
    before = (store / f"{batch.id}.data").read_text().split("\n")[:-1]
    assert 0 < len(before) < 600
    record = store / f"{late.id}.json"
    record.write_text(record.read_text().replace(str(late.expires_at), "1"))
    record = store / f"{given_up.id}.json"
    record.write_text(record.read_text().replace("validating", "cancelling"))
    source = store / f"{given_up.input_file_id}.data"
    with contextlib.closing(Results(store / f"{given_up.id}.data", source, given_up.id)) as results:
        results.add(parse_line(*next(read_texts(source))), None, {"code": "before the kill"})

    with start_tiny("--batch-store", store, "--batch-store-size", "2MiB") as server:
        again = openai_for(server.ready())
        ours, theirs = (rows(side, ended(side, batch).output_file_id) for side in (again, client))
        assert [row["line"] for row in ours] == list(range(1, 601))
        assert all(json.loads(row) in ours for row in before)
        for our, their in zip(ours, theirs, strict=True):
            assert our["response"]["body"]["choices"] == their["response"]["body"]["choices"]
        expired = ended(again, late)
        assert expired.status == "expired"
        assert [row["error"]["code"] for row in rows(again, expired.error_file_id)] == ["batch_expired"] * 2
        [fault] = rows(again, ended(again, given_up).error_file_id)
        assert fault["error"]["code"] == "before the kill"
        with pytest.raises(openai.APIStatusError, match="holds at most 2097152 bytes"):
            again.files.create(file=b"x" * (2 << 20), purpose="batch")
        overflowing = ended(again, start(again, b"x\n" * 10_000))
        assert (overflowing.status, overflowing.errors.data[0].code) == ("failed", "batch_store_full")


def test_the_manuals_batch_runs(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```python\n(.*?)```", MANUAL, re.S)
    exec(example.replace("http://127.0.0.1:8000", tiny.url), {})
    assert capsys.readouterr().out.startswith("Peru ")


def test_the_command_resumes_after_a_kill(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    [examples] = re.findall(r"```jsonl\n(.*?)```", MANUAL, re.S)
    source.write_text(examples + "oops\n" + jsonl(LONG_JOB), "utf-8-sig")
    flags = ["--load-format", "random", "--threads", "1", "--max-running", "16", "--max-tokens", "3"]
    flags += ["--seed", "0"]  # The manual's lines have none, and one draw in 60 ends before 3 tokens.
    command = [sys.executable, "-m", "octavo", "run", write_tiny_model(tmp_path), "-i", source, "-o", output]
    with subprocess.Popen([*command, *flags], start_new_session=True) as first:
        wait_for(lambda: first.poll() is not None or (output.exists() and output.stat().st_size > 20_000))
        os.killpg(first.pid, signal.SIGKILL)
    before = [json.loads(row) for row in output.read_text().split("\n")[:-1]]
    assert 0 < len(before) < 604

    second = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert second.returncode == 0 and "603 lines answered, 1 failed" in second.stderr
    found = [json.loads(row) for row in output.read_text().splitlines()]
    assert [row["line"] for row in found] == list(range(1, 605))
    assert all(row in found for row in before if not row["error"])
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in found[:2]] == [3, 3]
    assert found[3]["error"]["message"].startswith("line 4: not valid JSON")
    for row, body in list(zip(found[4:], LONG_JOB, strict=True))[::50]:
        assert row["response"]["body"]["choices"] == tiny.post(COMPLETIONS, **body)["choices"]
