"""The readers against the libraries that are too heavy for CI.

pip install bitsandbytes && pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.7.post3 accelerate
"""

import importlib
import importlib.util
import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from octavo.models.checkpoint import Checkpoint

OUTPUTS, INPUTS = 96, 128


def import_alone(name, monkeypatch):
    """Skips the __init__ files above a module, which need an older transformers."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        spec = importlib.util.find_spec(parent := ".".join(parts[:end]))
        if not spec:
            pytest.skip(f"needs {parent}")
        monkeypatch.setitem(sys.modules, parent, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def read(folder, tensors, config, shape=(OUTPUTS, INPUTS)):
    stored = {f"layer.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return Checkpoint(folder).read("layer.weight", *shape)


def on_a_grid(bits, groups):
    """A linear layer whose weights the format holds exactly, with their scales and zero points."""
    torch.manual_seed(0)
    scales = torch.randint(1, 8, (OUTPUTS, int(groups.max()) + 1)) / 256
    zeros = torch.randint_like(scales, 1, 2**bits)
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = (torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("group", "act_order"), [(32, False), (32, True), (48, True), (-1, False)])
def test_auto_gptq(tmp_path, monkeypatch, bits, group, act_order):
    library = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch)
    groups = (torch.randperm(INPUTS) if act_order else torch.arange(INPUTS)) // (group % (INPUTS + 1))
    layer, scales, zeros = on_a_grid(bits, groups)
    packed = library.QuantLinear(bits, group, INPUTS, OUTPUTS, bias=False)
    packed.pack(layer, scales, zeros, groups.int())
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    assert torch.equal(read(tmp_path, packed.state_dict(), config), layer.weight)


def test_autoawq(tmp_path, monkeypatch):
    library = import_alone("awq.modules.linear.gemm", monkeypatch)
    layer, scales, zeros = on_a_grid(4, torch.arange(INPUTS) // 32)
    packed = library.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    assert torch.equal(read(tmp_path, packed.state_dict(), config), layer.weight)


@pytest.mark.parametrize(
    ("kind", "nested", "storage", "shape"),
    [
        ("nf4", False, torch.uint8, (96, 128)),
        ("nf4", True, torch.uint8, (300, 128)),
        ("nf4", True, torch.bfloat16, (96, 128)),
        ("nf4", False, torch.uint8, (30, 50)),
        ("fp4", True, torch.uint8, (96, 128)),
    ],
)
def test_bitsandbytes(tmp_path, kind, nested, storage, shape):
    library = pytest.importorskip("bitsandbytes").functional
    torch.manual_seed(0)
    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    data, state = library.quantize_4bit(torch.randn(shape), **options)
    tensors = {"weight": data} | {f"weight.{name}": one for name, one in state.as_dict(packed=True).items()}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    torch.testing.assert_close(read(tmp_path, tensors, config, shape), library.dequantize_4bit(data, state))
