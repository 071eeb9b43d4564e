"""A GGUF file's tensors, under transformers' names and as transformers has them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from octavo.models.quantized.gguf.blocks import read_tensor
from octavo.models.quantized.gguf.config import ROPE_TENSORS
from octavo.models.quantized.gguf.header import TensorInfo, damaged, read_header
from octavo.models.quantized.quantizer import Matrix
from octavo.models.quantized.stored import Format, StoredModule
from octavo_backend import Scheme

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_SANDWICH = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_QWEN_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_OF_FAMILY = {
    "gemma2": _SANDWICH,
    "gemma3_text": _SANDWICH,
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen2_moe": _QWEN_EXPERTS,
    "qwen3_moe": _QWEN_EXPERTS,
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


class Gguf(Format):
    name: ClassVar[str] = "GGUF"

    unpacked_bytes: int = 0

    def held_bytes(self, file_bytes: int) -> dict[Scheme, int]:
        return {"int8": max(file_bytes, self.unpacked_bytes)}

    def read(self, module: StoredModule) -> None:
        """A file's tensors come quantized as they are: they have no companions."""


def open_gguf(path: Path, config: Mapping[str, Any]) -> dict[str, Callable[[], Matrix]]:
    """`config` is what was made of its metadata."""
    header = read_header(path.resolve())
    layer_names = _LAYER | _OF_FAMILY.get(config["model_type"], {})
    readers: dict[str, Callable[[], Matrix]] = {}
    for stored, info in header.tensors.items():
        if stored in ROPE_TENSORS:
            continue
        layer, module, part = match.groups() if (match := _NAME.fullmatch(stored)) else ("", "", "")
        if not (ours := (layer_names if layer else _OUTER).get(module)):
            raise header.unsupported(f"the tensor {stored!r}")
        name = f"model.layers.{layer}.{ours}.{part}" if layer else f"{ours}.{part}"
        if module == "ffn_gate_inp_shexp":  # Its one row may be stored as a vector.
            info = replace(info, shape=(1, info.shape[-1]))
        if len(info.shape) != (3 if "{}" in name else 1 if part == "bias" or "norm" in module else 2):
            raise damaged(header.path, f"{stored!r} has the shape {info.shape}")
        if "{}" in name:
            one = replace(info, shape=info.shape[1:])
            for index in range(info.shape[0]):
                readers[name.format(index)] = partial(
                    read_tensor, replace(one, start=one.start + index * one.size)
                )
        else:
            readers[name] = partial(_read, info, module, config)
    return readers


def _read(info: TensorInfo, module: str, config: Mapping[str, Any]) -> Matrix:
    """Undoes what llama.cpp's converter did to it."""
    tensor, family = read_tensor(info), config["model_type"]
    if family.startswith("gemma") and "norm" in module and isinstance(tensor, torch.Tensor):
        return tensor.float() - 1
    size = config["head_dim"]
    if (
        family in ("llama", "mixtral")
        and module in ("attn_q", "attn_k")
        and not len(tensor) % size + size % 2
    ):
        # It has made neighbours of the two dimensions of each of RoPE's pairs.
        return tensor[torch.arange(len(tensor)).view(-1, size // 2, 2).transpose(1, 2).flatten()]
    return tensor
