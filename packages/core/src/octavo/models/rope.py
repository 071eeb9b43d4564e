"""The table of rotary positions. It is fixed at load, so no token's angles depend on a later length."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from octavo_protocol import ErrorCode, OctavoError


def longest_context(config: Any, trained: int) -> int:
    """Some scalings stretch a model beyond its max_position_embeddings."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return trained
    return max(
        trained, int(rope.get("original_max_position_embeddings", trained) * (rope.get("factor") or 1))
    )


def rope_table(config: Any, head_size: int, context: int) -> Tensor:
    """For each position its cosines, then its sines."""
    kind = config.rope_parameters.get("rope_type", "default")
    if kind == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, scale = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    elif kind in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=context)
    else:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"config.json asks for the RoPE kind {kind!r}. "
            f"Known are: default, {', '.join(ROPE_INIT_FUNCTIONS)}.",
        )
    angles = np.outer(np.arange(context, dtype=np.float32), frequencies.numpy())
    table = np.empty((context, 2, len(frequencies)), np.float32)
    # Through float64, because float32 cosines differ in the last bit from one library path to another.
    table[:, 0] = np.cos(angles, dtype=np.float64) * scale
    table[:, 1] = np.sin(angles, dtype=np.float64) * scale
    return torch.from_numpy(table.reshape(context, -1))
