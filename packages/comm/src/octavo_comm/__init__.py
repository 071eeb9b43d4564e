"""Moves KV blocks from the process that holds them to the one that needs them."""

from octavo_protocol.siblings import check_siblings

check_siblings("octavo-comm")  # Before an import can fail less clearly.

from octavo_comm.interface import BlockSource, Connection, Demand, Listener, Pull, Transport
from octavo_comm.settings import Identity, Options
from octavo_comm.transports import connect, serve

__all__ = [
    "BlockSource",
    "Connection",
    "Demand",
    "Identity",
    "Listener",
    "Options",
    "Pull",
    "Transport",
    "connect",
    "serve",
]
