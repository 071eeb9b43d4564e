from typing import Any

import typer

from octavo.cli import options
from octavo.config.server import ServerSettings
from octavo.config.sources import load_settings


@options.with_settings(ServerSettings)
def serve(model: options.Model, config: options.Config = None, **settings: Any) -> None:
    """Serve a model over HTTP."""
    from octavo import server  # The other commands start faster without FastAPI.

    chosen = load_settings(ServerSettings, settings, config)
    if chosen.data_parallel == 1:
        raise typer.Exit(server.serve(model, chosen))
    from octavo import router

    router.serve_replicas(model, chosen)
