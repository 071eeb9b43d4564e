"""An engine's life: load, then take commands and step until told to end."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from octavo.config.settings import EngineSettings
from octavo.engine.build import build_engine
from octavo.engine.engine import Engine
from octavo.engine.link import Inbox
from octavo.engine.messages import Abort, Command, EngineInfo, Outputs, Report, Submit
from octavo_protocol import ErrorCode, ErrorInfo, OctavoError

log = logging.getLogger(__name__)


def serve(
    folder: Path,
    settings: EngineSettings,
    inbox: Inbox,
    deliver: Callable[[EngineInfo | Report], None],
    closed: threading.Event,
) -> None:
    def give_up_if_closed() -> None:
        if closed.is_set():
            raise OctavoError(ErrorCode.UNAVAILABLE, "the engine was closed while it loaded.")

    try:
        with torch.no_grad():
            engine = build_engine(folder, settings, give_up_if_closed)
            deliver(engine.info)
            while _take_commands(engine, inbox):
                updates = engine.step()
                deliver(Outputs(engine.scheduler.stats, updates))
    except OctavoError as error:
        deliver(error.info)
    except BaseException as error:
        log.exception("The engine failed.")
        deliver(ErrorInfo(code=ErrorCode.INTERNAL, message=f"the engine failed: {error!r}"))


def _take_commands(engine: Engine, inbox: Inbox) -> bool:
    """Sleeps while there is no work. Returns whether to go on."""
    idle = not engine.scheduler.busy
    while idle or not inbox.empty():
        commands = inbox.get()
        if commands is None:
            return False
        for command in commands:
            _apply(engine, command)
        idle = False
    return True


def _apply(engine: Engine, command: Command) -> None:
    if isinstance(command, Submit):
        engine.add(command)
    elif isinstance(command, Abort):
        engine.scheduler.abort(command.key, command.index)
    else:
        engine.scheduler.tables.pool.forget()
