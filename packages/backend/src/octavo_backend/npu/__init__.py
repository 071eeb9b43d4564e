"""Ascend NPUs, through torch_npu's fused ops. Importing this package does not import torch_npu."""

from octavo_backend.npu.backend import NpuBackend

__all__ = ["NpuBackend"]
