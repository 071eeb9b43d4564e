"""Tensors by name, one at a time, so that loading needs little more memory than the model."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from octavo.models.folder import read_json, weight_files
from octavo.models.quantized.formats import read_format
from octavo.models.quantized.gguf.tensors import open_gguf
from octavo.models.quantized.quantizer import Matrix, log_widening
from octavo.models.quantized.stored import StoredModule
from octavo_backend import Scheme
from octavo_protocol import ErrorCode, OctavoError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PACKED = ("qweight", "weight_packed")
"""What some formats call a module's weight."""
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}

Readers = dict[str, Callable[[], Matrix]]


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """Always floats: a quantized matrix is widened."""

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        """A module's weight, quantized if it is stored so. `transposed` is how a plain one is stored."""


class Checkpoint:
    def __init__(self, folder: Path, mapped: bool = False) -> None:
        """If `mapped`, only the parts of a tensor that are used are read from a safetensors file."""
        self._readers: Readers = {}
        if not (files := [folder / name for name in weight_files(folder)]):
            raise OctavoError.invalid(
                f"{folder} has no weights. It needs model.safetensors, pytorch_model.bin, "
                "an index of either, or one .pt file."
            )
        self._source = files[0].resolve() if files[0].suffix == ".gguf" else folder
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        self._format = read_format(config)
        for file in files:
            self._readers |= open_gguf(file, config) if file.suffix == ".gguf" else _readers(file, mapped)
        self.quantized_bytes: dict[Scheme, int] | None = None
        """What the weights take, if they are quantized and can stay so."""
        if self._format and not self._format.why_widened:
            self.quantized_bytes = self._format.held_bytes(sum(file.stat().st_size for file in files))
        self._has_widened = False

    def has(self, name: str) -> bool:
        module, _, part = name.rpartition(".")
        others = [f"{module}.{packed}" for packed in _PACKED] if self._format and part == "weight" else []
        return any(map(self._holds, [name, *others]))

    def read(self, name: str, *shape: int) -> Tensor:
        module, _, part = name.rpartition(".")
        is_matrix = part == "weight" and len(shape) == 2
        found = self.matrix(module, shape[0], shape[1]) if is_matrix else self._checked(name, shape)
        if isinstance(found, Tensor):
            return found
        if not self._has_widened:
            self._has_widened = True
            log_widening(f"{module} and its like are needed as floats")
        return found.widen()

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        if self._format:
            found = self._format.read(StoredModule(module, outputs, inputs, self._holds, self._tensor))
            if found is not None:
                return found
        if transposed:
            return self.read(f"{module}.weight", inputs, outputs).T
        return self._checked(f"{module}.weight", (outputs, inputs))

    def _checked(self, name: str, shape: tuple[int, ...]) -> Matrix:
        found = self._stored(name)
        if isinstance(found, Tensor) and found.dtype not in _FLOATS:
            raise OctavoError(
                ErrorCode.NOT_IMPLEMENTED,
                f"the weight {name} is {found.dtype}, and config.json has no quantization_config that "
                "accounts for it. Check that they belong together.",
            )
        if found.shape != shape:
            raise OctavoError.invalid(
                f"the weight {name} has shape {tuple(found.shape)}, but config.json implies {shape}. "
                "Check that they belong together."
            )
        return found

    def _tensor(self, name: str) -> Tensor:
        found = self._stored(name)
        assert isinstance(found, Tensor)
        return found

    def _stored(self, name: str) -> Matrix:
        if not self._holds(name):
            raise OctavoError.invalid(
                f"the weight {name} is missing from {self._source}. "
                "Check that config.json belongs to these files."
            )
        return self._readers[self._stored_name(name)]()

    def _holds(self, name: str) -> bool:
        return self._stored_name(name) in self._readers

    def _stored_name(self, name: str) -> str:
        # A checkpoint of the bare decoder lacks the first part, such as "model.".
        return name if name in self._readers else name.partition(".")[2]


class RandomTensors:
    """For benchmarks. The same in every process. Matrices are made on the device, which is far quicker."""

    quantized_bytes = None

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1 or "norm" in name:
            return torch.full(shape, 0.0 if name.endswith(".bias") else 1.0)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        bound = (3 / shape[1]) ** 0.5
        return torch.empty(shape, device=self._device).uniform_(-bound, bound, generator=generator)

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        if transposed:
            return self.read(f"{module}.weight", inputs, outputs).T
        return self.read(f"{module}.weight", outputs, inputs)


def _readers(path: Path, mapped: bool) -> Readers:
    names, read = open_tensors(path)
    if mapped and path.suffix == ".safetensors":
        read = partial(_map_tensor, path)
    return {_current_name(name): partial(read, name) for name in names}


def _map_tensor(path: Path, name: str) -> Tensor:
    """A mapping of its own, so that its pages go with it."""
    tensor: Tensor = safe_open(path, "pt").get_tensor(name)
    return tensor


def _current_name(name: str) -> str:
    return next((name.removesuffix(old) + new for old, new in _OLD_NAMES.items() if name.endswith(old)), name)


def open_tensors(path: Path) -> tuple[Iterable[str], Callable[[str], Tensor]]:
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
