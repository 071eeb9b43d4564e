"""AWQ, in AutoAWQ's GEMM layout."""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor

from octavo.models.quantized.stored import Format, StoredModule, integers, unpack
from octavo_backend import Quantized

_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda value: str(value).lower())]


class Awq(Format):
    name: ClassVar[str] = "AWQ"

    bits: Literal[4] = 4
    group_size: int = 128
    zero_point: Literal[True] = True
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    """A later name for the version."""

    def read(self, module: StoredModule) -> Quantized | None:
        if not module.has("qweight"):
            return None
        words = -(-module.outputs // 8)
        codes = _by_output(module.read("qweight", torch.int32, module.inputs, words))
        blocks = [(1, self.group_size)] if self.group_size > 0 else []
        scales, group = module.scales("scales", blocks, turned=True)
        zeros = _by_output(module.read("qzeros", torch.int32, scales.shape[1], words))
        return integers(codes[: module.outputs], scales, group, 4, zeros[: module.outputs])


def _by_output(words: Tensor) -> Tensor:
    """A word holds eight outputs: the even ones, then the odd ones."""
    return unpack(words, 4).view(len(words), -1, 2, 4).transpose(2, 3).flatten(1).T
