import functools

import pytest
from huggingface_hub import constants
from quantized_tools import MODELS, Source
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="session")
def source(make_checkpoint):
    """Makes one of MODELS, or another family, in floats."""

    @functools.cache
    def make(name):
        family, changes = MODELS[name]
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 224}
        folder, model = make_checkpoint(family, **sizes | changes)
        # Tamer matrices, so that a rounding does not grow until it hides a fault.
        weights = {
            name: tensor * (3 / tensor.shape[1] ** 0.5) if tensor.ndim == 2 else tensor.clone()
            for name, tensor in load_file(folder / "model.safetensors").items()
        }
        save_file(weights, folder / "model.safetensors")
        return Source(folder, model.config, weights)

    return make


@pytest.fixture(autouse=True)
def own_assets(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path_factory.getbasetemp() / "assets")
