"""Settings, plugins, imports and the README."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from comm_tools import identity

from octavo_comm import Options, connect, serve
from octavo_protocol import OctavoError


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_readme_example_prints_what_it_says():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert run_python(example).splitlines() == re.findall(r"print\(.*  # (.*)", example) != []


def test_comm_needs_neither_torch_nor_numpy():
    assert run_python("import sys, octavo_comm; print({'torch', 'numpy'} & set(sys.modules))") == "set()\n"


def test_a_listener_takes_loopback_and_shares_no_port(transport):
    with serve(None, identity(), transport=transport) as listener:
        assert listener.address.startswith("127.0.0.1:")
        with pytest.raises(OctavoError, match="free port") as caught:
            serve(None, identity(), listener.address, transport=transport)
        assert caught.value.code == "unavailable"


@pytest.mark.parametrize("address", ["", "host", ":80", "host:65536", "http://host:80", "unix:80", "::1:80"])
def test_a_bad_address_is_refused(address):
    for call in (lambda: connect(address, identity()), lambda: serve(None, identity(), address)):
        with pytest.raises(OctavoError, match="HOST:PORT"):
            call()


@pytest.mark.parametrize(
    "bad", [{"channels": 0}, {"channels": 65}, {"max_pulls": 1.5}, {"token": ""}, {"tls_key": "key.pem"}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(OctavoError) as caught:
        Options(**bad)
    assert [caught.value.param] == list(bad)


def test_the_token_is_not_printed():
    assert "hush" not in repr(Options(token="hush"))


def test_a_plugin_is_found_by_its_entry_point(tmp_path, monkeypatch):
    with pytest.raises(OctavoError, match="Choose from auto, grpc, shm"):
        connect("host:1", identity(), transport="pigeon")
    (tmp_path / "pigeon_post.py").write_text("class Pigeon:\n  def connect(self, to, *_): return 'to ' + to")
    info = tmp_path / "pigeon_post-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: pigeon-post\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[octavo.transports]\npigeon = pigeon_post:Pigeon\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert connect("host:1", identity(), transport="pigeon") == "to host:1"
