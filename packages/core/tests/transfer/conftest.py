import pytest

from octavo_backend.cpu import CpuBackend


@pytest.fixture(params=[1, 2], ids=["settled at once", "a step in flight"])
def either_depth(request, monkeypatch):
    monkeypatch.setattr(CpuBackend, "steps_in_flight", request.param)
