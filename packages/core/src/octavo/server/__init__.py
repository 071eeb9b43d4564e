"""The HTTP server."""

from octavo.server.lifecycle import serve

__all__ = ["serve"]
