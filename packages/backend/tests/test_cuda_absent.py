"""With no GPU, asking for the cuda backend costs nothing. Its own tests are in gpu/."""

import sys

import pytest
import torch

from octavo_backend.cuda import CudaBackend


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.filterwarnings("error")
def test_says_why_and_imports_no_kernels():
    assert "CUDA" in CudaBackend.why_unavailable()
    assert not [
        name for name in sys.modules if name.startswith(("octavo_backend.cuda.", "octavo_kv_cache.cuda"))
    ]
