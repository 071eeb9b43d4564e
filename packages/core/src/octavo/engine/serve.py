"""An engine's life: load, then take commands and step until told to end."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from octavo.config.settings import EngineSettings
from octavo.engine.build import build_engine
from octavo.engine.engine import Engine
from octavo.engine.grammars import Grammars
from octavo.engine.link import Inbox
from octavo.engine.messages import (
    Abort,
    Command,
    Compiled,
    EngineInfo,
    Outputs,
    Report,
    ResetPrefixCache,
    Submit,
    Update,
    Vocabulary,
)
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

    grammars = Grammars(lambda compiled: inbox.put([compiled]))
    try:
        with torch.no_grad():
            engine = build_engine(folder, settings, give_up_if_closed)
            deliver(engine.info)
            while (commands := _take_commands(engine, inbox)) is not None:
                updates = [update for command in commands for update in _apply(engine, grammars, command)]
                updates += engine.step()
                deliver(Outputs(engine.scheduler.stats, updates))
    except OctavoError as error:
        deliver(error.info)
    except BaseException as error:
        log.exception("The engine failed.")
        deliver(ErrorInfo(code=ErrorCode.INTERNAL, message=f"the engine failed: {error!r}"))
    finally:
        grammars.close()


def _take_commands(engine: Engine, inbox: Inbox) -> list[Command] | None:
    """Sleeps while there is no work. None means to end."""
    taken: list[Command] = []
    while not (taken or engine.scheduler.busy) or not inbox.empty():
        commands = inbox.get()
        if commands is None:
            return None
        taken += commands
    return taken


def _apply(engine: Engine, grammars: Grammars, command: Command) -> list[Update]:
    match command:
        case Submit(grammar=None):
            engine.add(command)
        case Submit():
            grammars.begin(command)
        case Compiled(submit):
            try:
                guides = grammars.take(command)
            except OctavoError as error:
                choices = range(submit.request.sampling.n)
                return [Update(submit.key, choice, [], None, "error", error.info) for choice in choices]
            if guides:
                engine.add(submit, guides)
        case Abort(key, index):
            grammars.abort(key)
            engine.scheduler.abort(key, index)
        case Vocabulary():
            grammars.load(command)
        case ResetPrefixCache():
            engine.scheduler.tables.pool.forget()
    return []
