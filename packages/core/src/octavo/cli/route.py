from typing import Any

from octavo.cli import options
from octavo.config.router import RouterSettings
from octavo.config.sources import load_settings


@options.with_settings(RouterSettings)
def route(config: options.Config = None, **settings: Any) -> None:
    """Put one address in front of several servers."""
    from octavo import router  # The other commands start faster without FastAPI.

    router.route(load_settings(RouterSettings, settings, config))
