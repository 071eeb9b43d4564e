"""From the `speculate` setting to a proposer."""

from collections.abc import Callable
from pathlib import Path

from octavo.config.settings import EngineSettings
from octavo.engine.messages import EngineInfo
from octavo.engine.speculation.ngram import Ngrams
from octavo.engine.speculation.proposer import Proposer
from octavo.models.model import Model
from octavo_protocol import ErrorCode, OctavoError


def load_proposer(
    folder: Path, model: Model, info: EngineInfo, settings: EngineSettings, on_layer: Callable[[], None]
) -> tuple[Model, Proposer | None]:
    """The model comes back as the proposer needs it. `info` is from before the KV cache is sized."""
    if not settings.speculate:
        return model, None
    if settings.speculate != "ngram":
        raise OctavoError(ErrorCode.NOT_IMPLEMENTED, "speculate takes only ngram.", "speculate")
    return model, Ngrams()
