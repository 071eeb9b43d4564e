"""From ggml's blocks to codes, scales and offsets. No weight changes: 5 and 6 bits become 8."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.models.quantized.gguf.header import TensorInfo
from octavo.models.quantized.quantizer import Matrix
from octavo.models.quantized.stored import Bits
from octavo_backend import Quantized

Array = NDArray[Any]
Parts = tuple[Array, Array, Array | None]
"""Codes, scales and offsets, with a row for each block."""

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_tensor(info: TensorInfo) -> Matrix:
    data = np.empty(info.size, np.uint8)
    info.read_into(data)
    if info.type.name in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[info.type.name]).view(info.shape)
    bits, decode = _DECODERS[info.type.name]

    def by_row(part: Array) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(part)).view(info.shape[0], -1)

    with np.errstate(all="ignore"):  # Scales that are not finite fail the requests that meet them.
        codes, scales, offsets = decode(data.reshape(-1, info.type.bytes))
    group = codes.size // scales.size
    return Quantized(
        by_row(codes.view(np.int8)), by_row(scales), group, bits, None if offsets is None else by_row(offsets)
    )


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes gives the lowest `bits` of all of them, then the next lowest, and so on."""
    words = np.ascontiguousarray(data).view(np.uint64)  # Eight bytes at once.
    mask, runs = np.uint64(0x0101010101010101 * ((1 << bits) - 1)), f"V{run}"
    planes = [(words >> np.uint64(shift) & mask).view(runs) for shift in range(0, 8, bits)]
    return np.stack(planes, -1).view(np.uint8).reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    return _fields(data[:, 4:], 4, 16) | np.unpackbits(data[:, :4], 1, bitorder="little") * 16


def _k_scales(blocks: Array) -> tuple[Array, Array]:
    """Eight scales and eight minimums of 6 bits, times a float for each kind."""
    low, packed = blocks[:, 4:12].reshape(-1, 2, 4), blocks[:, 12:16]
    high = np.stack([packed & 15, packed >> 4], 1) | low >> 6 << 4
    both = np.concatenate([low & 63, high], 2) * blocks[:, :4].view(np.float16).astype(np.float32)[..., None]
    return both[:, 0], both[:, 1]


def _q8_0(blocks: Array) -> Parts:
    return blocks[:, 2:], _half(blocks, 0), None


def _q4_0(blocks: Array) -> Parts:
    return _fields(blocks[:, 2:], 4, 16) - 8, _half(blocks, 0), None


def _q4_1(blocks: Array) -> Parts:
    scales = _half(blocks, 0)
    return _fields(blocks[:, 4:], 4, 16) - 8, scales, _half(blocks, 2) + 8 * scales.astype(np.float32)


def _q5_0(blocks: Array) -> Parts:
    return _five_bits(blocks[:, 2:]) - 16, _half(blocks, 0), None


def _q5_1(blocks: Array) -> Parts:
    scales = _half(blocks, 0)
    return _five_bits(blocks[:, 4:]) - 16, scales, _half(blocks, 2) + 16 * scales.astype(np.float32)


def _q4_k(blocks: Array) -> Parts:
    scales, minimums = _k_scales(blocks)
    return _fields(blocks[:, 16:], 4, 32) - 8, scales, 8 * scales - minimums


def _q5_k(blocks: Array) -> Parts:
    scales, minimums = _k_scales(blocks)
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16
    return codes - 16, scales, 16 * scales - minimums


def _q6_k(blocks: Array) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    return codes - 32, blocks[:, 192:208].view(np.int8) * _half(blocks, 208).astype(np.float32), None


# Codes are centred on 0, so that offsets are small and a kernel may round them.
_DECODERS: dict[str, tuple[Bits, Callable[[Array], Parts]]] = {
    "Q8_0": (8, _q8_0),
    "Q4_0": (4, _q4_0),
    "Q4_1": (4, _q4_1),
    "Q5_0": (8, _q5_0),
    "Q5_1": (8, _q5_1),
    "Q4_K": (4, _q4_k),
    "Q5_K": (8, _q5_k),
    "Q6_K": (8, _q6_k),
}
