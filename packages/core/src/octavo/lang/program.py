"""A function as a program, and the ways to run it."""

import functools
import inspect
import queue
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Concatenate, Generic, ParamSpec

from octavo.api.base import BaseLLM
from octavo.lang.endpoint import Endpoint, model_of
from octavo.lang.state import Listener, Run, State
from octavo_protocol import OctavoError

P = ParamSpec("P")

Target = BaseLLM | Endpoint


class Program(Generic[P]):
    def __init__(self, body: Callable[Concatenate[State, P], Any]) -> None:
        if inspect.iscoroutinefunction(body) or inspect.isgeneratorfunction(body):
            raise OctavoError.invalid(
                "a program is a plain function. Its calls overlap without async or yield."
            )
        self._body = body
        functools.update_wrapper(self, body, updated=())

    def __call__(self, state: State, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """As a part of another program, on that one's state."""
        if not isinstance(state, State):
            raise OctavoError.invalid("a program's first argument is a state. To start one, call its run().")
        return self._body(state, *args, **kwargs)

    def run(self, target: Target, /, *args: P.args, **kwargs: P.kwargs) -> State:
        """Returns when the program and all of its branches have ended."""
        return self._execute(Run(model_of(target)), None, *args, **kwargs)

    def run_batch(
        self, target: Target, arguments: Iterable[Mapping[str, Any]], *, concurrency: int = 128
    ) -> list[State]:
        """A run for each set of keywords, side by side. A failure stops them all."""
        model = model_of(target)
        work = [(Run(model), keywords) for keywords in arguments]
        execute: Callable[..., State] = self._execute
        with ThreadPoolExecutor(concurrency, "octavo-lang") as pool:
            try:
                futures = [pool.submit(execute, run, None, **keywords) for run, keywords in work]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                for run, _ in work:
                    run.stop()
                raise
        return [future.result() for future in futures]

    def stream(
        self, target: Target, /, *args: P.args, **kwargs: P.kwargs
    ) -> Generator[tuple[str | None, str], None, None]:
        """What the model adds to the program's own state, after its name. Closing it stops the work."""
        run = Run(model_of(target))
        pieces: queue.SimpleQueue[tuple[str | None, str] | None] = queue.SimpleQueue()
        with ThreadPoolExecutor(1, "octavo-lang") as pool:
            future = pool.submit(
                self._execute, run, lambda name, text: pieces.put((name, text)), *args, **kwargs
            )
            future.add_done_callback(lambda _: pieces.put(None))
            try:
                while piece := pieces.get():
                    yield piece
            finally:
                run.stop()
        future.result()

    def _execute(self, run: Run, listener: Listener | None, /, *args: P.args, **kwargs: P.kwargs) -> State:
        run.check()
        state = State(run, listener)
        try:
            state.result = self._body(state, *args, **kwargs)
            run.end(wait=True)
            run.check()
        except BaseException as error:
            run.stop(error)
            run.end(wait=False)  # Each call stops at its next token.
            raise
        return state


def function(body: Callable[Concatenate[State, P], Any]) -> Program[P]:
    """Makes a program of a function whose first argument is a State."""
    return Program(body)
