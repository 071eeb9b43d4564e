import pytest
import torch

from octavo_backend import Backend
from octavo_backend.cpu import CpuBackend, library


@pytest.fixture(params=library.usable_instruction_sets() or ["none was built"])
def new_cpu(request, monkeypatch):
    """Makes `cpu` backends, once for each instruction set that this processor has."""
    monkeypatch.setenv(library.VARIABLE, request.param)
    return CpuBackend


@pytest.fixture
def cpu(new_cpu):
    return new_cpu(2)


@pytest.fixture
def reference():
    return Backend()


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)
