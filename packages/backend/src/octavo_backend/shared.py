"""Memory that processes of one host share. It has no name, so nothing is left when they end."""

import mmap
import os
import secrets
import weakref
from pathlib import Path


class SharedMemory:
    """Zeroed, and taken from the system only where it is touched. Raises OSError where there is none."""

    def __init__(self, size: int) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd")
        name = f"octavo-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.pages = mmap.mmap(descriptor, size)
        self.address = f"/proc/{os.getpid()}/fd/{descriptor} {name}"
        """For `attach`, while this object lives."""


def attach(address: str) -> mmap.mmap | None:
    """None if that memory is on another host, or otherwise out of reach."""
    path, _, name = address.partition(" ")
    try:
        if name and name in str(Path(path).readlink()):
            with Path(path).open("r+b") as file:
                return mmap.mmap(file.fileno(), 0)
    except OSError:
        pass
    return None
