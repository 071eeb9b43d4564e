"""The `cpu` backend: SIMD kernels in C++, whose source is in the package's native/ folder."""

from octavo_backend.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
