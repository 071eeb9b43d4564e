"""CUDA C++ without a toolkit: the NVRTC that comes with torch compiles it, and the driver runs it."""

import ctypes
import functools
import hashlib
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

DRIVER = "libcuda.so.1"
_MOST_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def compile_cubin(source: str, capability: int | str) -> bytes:
    """The result is kept in Triton's cache. A product is never fused into a sum unless the source says so."""
    options = [f"--gpu-architecture=sm_{capability}", "--fmad=false", "--std=c++17"]
    cache = get_cache_manager(hashlib.sha256(f"{torch.version.cuda} {options} {source}".encode()).hexdigest())
    if path := cache.get_file("nvrtc.cubin"):
        return Path(path).read_bytes()
    cubin = _compile(source, options)
    cache.put(cubin, "nvrtc.cubin")
    return cubin


def _compile(source: str, options: Sequence[str]) -> bytes:
    nvrtc, program = _nvrtc(), c_void_p()

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"NVRTC failed with status {status}")

    def read(what: str) -> bytes:
        size = c_size_t()
        check(getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return buffer.raw

    check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None))
    try:
        encoded = (c_char_p * len(options))(*map(str.encode, options))
        if nvrtc.nvrtcCompileProgram(program, len(options), encoded):
            log = read("ProgramLog").decode(errors="replace").strip("\0\n")
            raise RuntimeError(f"NVRTC could not compile with {options[0]}: {log}")
        return read("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


class Kernel:
    """Lives in the device's primary context, which is torch's too, for as long as the process does."""

    def __init__(self, cubin: bytes, name: str, ordinal: int, shared_bytes: int = 0) -> None:
        self._shared_bytes = shared_bytes
        self._driver = ctypes.CDLL(DRIVER)
        self._context, self._function = c_void_p(), c_void_p()
        device, module = ctypes.c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", byref(module), cubin)
        self._call("cuModuleGetFunction", byref(self._function), module, name.encode())
        if shared_bytes:
            self._call("cuFuncSetAttribute", self._function, _MOST_SHARED_BYTES, shared_bytes)

    def launch(self, grid: tuple[int, int], threads: int, stream: int, arguments: Sequence[Any]) -> None:
        """`arguments` are ctypes values."""
        addresses = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._call("cuCtxSetCurrent", self._context)  # A new thread has none.
        sizes = *grid, 1, threads, 1, 1, self._shared_bytes
        self._call("cuLaunchKernel", self._function, *sizes, c_void_p(stream), addresses, None)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{name} failed: {(text.value or b'unknown').decode()} ({status})")


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    major = (torch.version.cuda or "*").partition(".")[0]
    for folder in sys.path:
        for path in Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{major}"):
            # NVRTC asks for this one by name alone, and a wheel's folder is not on the loader's path.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    try:
        return ctypes.CDLL(f"libnvrtc.so.{major}")
    except OSError:
        raise RuntimeError("NVRTC was not found. Install a CUDA build of torch, which has it.") from None
