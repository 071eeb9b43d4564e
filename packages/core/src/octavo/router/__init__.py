"""One address in front of several servers. It loads no model and no tokenizer."""

from octavo.router.lifecycle import route, serve_replicas

__all__ = ["route", "serve_replicas"]
