"""The settings that only `octavo serve` has."""

from typing import Annotated

from pydantic import Field

from octavo.config.settings import EngineSettings


class ServerSettings(EngineSettings):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on."""
    served_model_name: str | None = None
    """The model's name in the API. Default: MODEL as given."""
