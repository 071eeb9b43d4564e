"""Moves KV blocks from the process that holds them to the one that needs them."""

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
