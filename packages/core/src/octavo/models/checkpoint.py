"""Tensors by name, one at a time, so that loading needs little more memory than the model."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from octavo.models.folder import weight_files
from octavo_protocol import ErrorCode, OctavoError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Reader = Callable[[str], Tensor]


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[str, Reader] = {}
        if not (files := weight_files(folder)):
            raise OctavoError.invalid(
                f"{folder} has no weights. It needs model.safetensors, pytorch_model.bin, "
                "an index of either, or one .pt file."
            )
        for name in files:
            self._readers |= dict.fromkeys(*_open(folder / name))

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._readers

    def read(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise OctavoError.invalid(
                f"the weight {name} is missing from {self._folder}. "
                "Check that config.json belongs to these files."
            )
        stored = self._stored_name(name)
        tensor = self._readers[stored](stored)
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
        return name if name in self._readers else name.partition(".")[2]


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


def _open(path: Path) -> tuple[Iterable[str], Reader]:
    """The names in a file, and the way to their tensors."""
    try:
        with path.open("rb") as file:
            start = file.read(23)
    except OSError as error:
        raise OctavoError.invalid(f"cannot read {path} ({error.strerror}). Download it again.") from None
    if start == b"version https://git-lfs":
        raise OctavoError.invalid(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    try:
        if path.suffix == ".safetensors":
            # Not mapped, since mapped pages would count as this process's memory beside the packed copy.
            opened = safe_open(path, "pt", backend="pread")
            return opened.keys(), opened.get_tensor
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise OctavoError.invalid(
            f"{path} is damaged, or holds objects other than tensors, which could run code. "
            "Download it again, or use safetensors."
        ) from None
    except Exception as error:  # torch.load raises many kinds.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise OctavoError.invalid(f"{path} is damaged or cut short ({reason}). Download it again.") from None
    named = state.items() if isinstance(state, dict) else ()
    if not (tensors := {name: value.detach() for name, value in named if isinstance(value, Tensor)}):
        raise OctavoError.invalid(f"{path} is not a dict of tensors by name. Save the model's state_dict().")
    return tensors, tensors.__getitem__
