"""transformers' own image encoder, without its language model. It runs on the host, in float32."""

import copy
import json
import threading
from concurrent.futures import CancelledError
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModel

from octavo.models.checkpoint import Tensors
from octavo.models.vision import files
from octavo.models.vision.families import Vision
from octavo_protocol import ErrorCode, OctavoError, PromptImage


class Encoder:
    """For one thread at a time."""

    def __init__(self, vision: Vision, tensors: Tensors, threads: int, most_pixels: int) -> None:
        self._vision = vision
        self._threads = threads
        self._most_pixels = most_pixels
        self._cancelled = threading.Event()
        self.width: int = vision.config.text_config.hidden_size
        self._model = _load(vision, tensors)
        for module in self._model.modules():
            module.register_forward_pre_hook(self._stop_if_cancelled)
        libraries = [version(name) for name in ("torch", "transformers", "pillow")]
        facts = [libraries, torch.backends.cpu.get_cpu_capability(), threads]
        self.numerics = json.dumps([*facts, vision.processor.to_json_string()])
        """All that decides the features' bits, besides the weights and the image."""

    def __call__(self, image: PromptImage, cancelled: threading.Event) -> NDArray[np.float32]:
        self._cancelled = cancelled
        torch.set_num_threads(self._threads)
        pixels = files.decode(image.data, self._most_pixels)
        with torch.inference_mode():
            features = self._vision.features(self._model, pixels, image.detail)
        if len(features) != (count := image.grid[0] * image.grid[1]):
            raise OctavoError(
                ErrorCode.INTERNAL,
                f"the encoder made {len(features)} features for an image of {count} tokens. "
                "Check that the model's preprocessor_config.json belongs to its config.json.",
            )
        if not features.isfinite().all():
            raise OctavoError(ErrorCode.INTERNAL, "an image's features are not finite. Check the weights.")
        return features.numpy()

    def _stop_if_cancelled(self, *_: object) -> None:
        if self._cancelled.is_set():
            raise CancelledError


def _load(vision: Vision, tensors: Tensors) -> Any:
    config = copy.deepcopy(vision.config)
    text = config.text_config
    text.num_hidden_layers, text.layer_types, text.vocab_size, text.pad_token_id = 0, [], 1, None
    model = AutoModel.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for part in vision.parts:
        weights = getattr(model, part).state_dict()
        for name, weight in weights.items():
            weight.copy_(_read(tensors, part, name, weight))
    return model


def _read(tensors: Tensors, part: str, name: str, like: Tensor) -> Tensor:
    # Older checkpoints have one more level in a CLIP tower.
    older = f"{part}.vision_model.{name}"
    return tensors.read(older if tensors.has(older) else f"model.{part}.{name}", *like.shape)
