"""The main program of one of `data_parallel` servers. Its argument is a socket to listen on."""

import os
import pickle
import socket
import sys
import threading

from octavo.server.lifecycle import serve
from octavo_protocol import OctavoError


def main() -> None:
    model, settings, replicas = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if settings.threads is None:
        from octavo_backend.host import usable_cores

        settings = settings.model_copy(
            update={"threads": max(usable_cores() // (replicas * settings.ranks), 1)}
        )
    try:
        sys.exit(serve(model, settings, socket.socket(fileno=int(sys.argv[1]))))
    except OctavoError as error:
        sys.exit(f"error: {error.message}")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
