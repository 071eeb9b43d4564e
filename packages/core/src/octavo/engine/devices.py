"""Choosing a backend among the installed ones."""

import logging

from octavo.config import plugins
from octavo_backend import Backend
from octavo_protocol import ErrorCode, OctavoError

log = logging.getLogger(__name__)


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
