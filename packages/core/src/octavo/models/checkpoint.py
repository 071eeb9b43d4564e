"""Tensors by name, one at a time, so that loading needs little more memory than the model."""

import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.models.folder import weight_files
from octavo_protocol import ErrorCode, OctavoError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        for name in weight_files(folder):
            file = _open(folder / name)
            self._files |= dict.fromkeys(file.keys(), file)

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise OctavoError.invalid(
                f"the weight {name} is missing from {self._folder}. "
                "Check that config.json belongs to these files."
            )
        stored = self._stored_name(name)
        tensor: Tensor = self._files[stored].get_tensor(stored)
        if tensor.dtype not in _FLOATS:
            raise OctavoError(
                ErrorCode.NOT_IMPLEMENTED,
                f"the weight {name} is {tensor.dtype}. Use an unquantized checkpoint.",
            )
        if tensor.shape != shape:
            raise OctavoError.invalid(
                f"the weight {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}. "
                "Check that they belong together."
            )
        return tensor

    def _stored_name(self, name: str) -> str:
        # A checkpoint of the bare decoder lacks the first part, such as "model.".
        return name if name in self._files else name.partition(".")[2]


class RandomTensors:
    """For benchmarks. The same in every process."""

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1 or "norm" in name:
            return torch.full(shape, 0.0 if name.endswith(".bias") else 1.0)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        bound = (3 / shape[1]) ** 0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise OctavoError.invalid(
            f"{path} is missing. Octavo reads safetensors; download or convert the weights."
        )
    try:
        # Not mapped, since mapped pages would count as this process's memory beside the packed copy.
        return safe_open(path, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise OctavoError.invalid(f"{path} is a Git LFS pointer. Run `git lfs pull`.") from None
        raise OctavoError.invalid(f"{path} is damaged or cut short ({error}). Download it again.") from None
