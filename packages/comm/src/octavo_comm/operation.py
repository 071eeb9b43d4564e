"""The life of one exchange on either side: it has a deadline, and it ends once."""

import logging
import threading
import time
from collections.abc import Callable

from octavo_protocol import ErrorCode, OctavoError

log = logging.getLogger("octavo_comm")


class Operation:
    def __init__(self, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout
        self._lock = threading.Lock()
        self._over = False
        self._failure: OctavoError | None = None
        self._callbacks: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        return self._failure is not None

    def on_cancel(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self._over:
                self._callbacks.append(callback)
                return
        if self.cancelled:
            call_safely(callback)

    def end(self, error: OctavoError | None = None) -> OctavoError | None:
        """The first call decides the outcome, which every call returns. After a success no callback runs."""
        with self._lock:
            if self._over:
                return self._failure
            # A copy, as the frames in a traceback would pin buffers and rings until a garbage collection.
            self._over, self._failure = True, error and _copy(error)
            callbacks, self._callbacks = self._callbacks, []
        if error:
            for callback in callbacks:
                call_safely(callback)
        return self._failure

    def remaining(self) -> float:
        """The seconds left. Raises if there are none, or if the operation has failed."""
        if self._failure:
            raise _copy(self._failure)
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise too_late()
        return seconds


def _copy(error: OctavoError) -> OctavoError:
    return OctavoError.from_info(error.info)


def too_late() -> OctavoError:
    return OctavoError(
        ErrorCode.DEADLINE_EXCEEDED,
        "the KV transfer passed its deadline. Check the other side, or wait longer.",
    )


def as_octavo_error(error: Exception, where: str) -> OctavoError:
    """A bug's details go to this side's log, not to the other side."""
    if isinstance(error, OctavoError):
        return error
    log.error("%s failed", where, exc_info=error)
    return OctavoError(ErrorCode.INTERNAL, f"{where} failed with {type(error).__name__}. See its log.")


def call_safely(callback: Callable[..., object], *args: object) -> None:
    try:
        callback(*args)
    except Exception:
        log.exception("a callback of a KV transfer failed")


def spawn(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"octavo-comm-{name}", daemon=True)
    thread.start()
    return thread
