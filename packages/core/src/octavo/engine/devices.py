"""Choosing a backend among the installed ones."""

import logging
from pathlib import Path

from octavo.config import plugins
from octavo.config.settings import EngineSettings
from octavo.models.folder import weight_files
from octavo_backend import Backend
from octavo_protocol import ErrorCode, OctavoError

log = logging.getLogger(__name__)


def open_backend(folder: Path, settings: EngineSettings) -> Backend:
    """Call it before importing transformers, so that the backend can prepare during those seconds."""
    backend = choose_backend(settings.device)(settings.threads)
    if settings.load_format == "auto":
        files = [folder / name for name in weight_files(folder)]
        stored = sum(file.stat().st_size for file in files if file.exists())
        backend.expect_weights(stored // {None: 1, "int4": 4}.get(settings.quantize, 2))
    return backend


def choose_backend(device: str) -> type[Backend]:
    if device != "auto":
        return _load(device)
    usable, problems = survey_backends()
    best = max(usable.values(), key=lambda backend: backend.preference)
    if best is Backend:
        log.warning("Running on the slow, inexact reference backend. %s", " ".join(problems.values()))
    return best


def survey_backends() -> tuple[dict[str, type[Backend]], dict[str, str]]:
    """Those that can run here, and what is wrong with each of the others."""
    usable, problems = {}, {}
    for name in plugins.plugin_names(plugins.BACKENDS):
        try:
            usable[name] = _load(name)
        except OctavoError as error:
            problems[name] = error.message
    return usable, problems


def _load(name: str) -> type[Backend]:
    backend: type[Backend] = plugins.load_plugin(plugins.BACKENDS, name, "device")
    if reason := backend.why_unavailable():
        raise OctavoError(ErrorCode.UNAVAILABLE, f"the device {name!r} cannot be used: {reason}.", "device")
    return backend
