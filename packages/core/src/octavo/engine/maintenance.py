"""Orders that change the model while it serves. Each is answered with a `Done`."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from octavo.engine.engine import Engine
from octavo.engine.link import Inbox
from octavo.engine.messages import Call, Done, LoadAdapter
from octavo.models.lora import Lora, read_lora
from octavo_protocol import ErrorCode, ErrorInfo, OctavoError

log = logging.getLogger(__name__)


class Maintenance:
    def __init__(self, engine: Engine, inbox: Inbox, deliver: Callable[[Done], None]) -> None:
        self._variants = engine.runner.variants
        self._inbox = inbox
        self._deliver = deliver

    def load_adapter(self, order: LoadAdapter) -> None:
        """Steps go on while its files are read."""

        def install(lora: Lora) -> None:
            self._variants.load(order.key, lora)
            self._deliver(Done(order.key, lora.digest))

        def read() -> None:
            work = partial(install, read_lora(order.folder))
            self._inbox.put([Call(partial(self._attempt, order.key, work))])

        threading.Thread(
            target=self._attempt, args=(order.key, read), name="octavo-lora", daemon=True
        ).start()

    def _attempt(self, key: int, work: Callable[[], None]) -> None:
        try:
            work()
        except OctavoError as error:
            self._deliver(Done(key, error=error.info))
        except Exception as error:  # It must not end the engine.
            log.exception("The model could not be changed.")
            self._deliver(Done(key, error=ErrorInfo(code=ErrorCode.INTERNAL, message=repr(error))))
