"""A prompt in the making. Its steps run in order on a thread of its own, so that adding one never waits."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

from octavo.lang.parts import Gen, Image, Part, Parts, Role, Select, as_parts
from octavo.lang.prompt import Message, Model, Prompt, extend
from octavo_protocol import OctavoError

MAX_BRANCHES = 1024

Listener = Callable[[str | None, str], None]


class Run:
    """What the states of one run of a program share. The first failure stops them all."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.failure: BaseException | None = None
        self.has_ended = False
        self._threads: list[ThreadPoolExecutor] = []
        self._lock = threading.Lock()

    def new_thread(self) -> ThreadPoolExecutor:
        with self._lock:
            if len(self._threads) > MAX_BRANCHES:
                raise OctavoError.invalid(
                    f"a run has at most {MAX_BRANCHES} branches. Use run_batch for more."
                )
            self._threads.append(ThreadPoolExecutor(1, "octavo-lang"))
            return self._threads[-1]

    def stop(self, failure: BaseException | None = None) -> None:
        with self._lock:
            self.failure = self.failure or failure or CancelledError()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def end(self, *, wait: bool) -> None:
        self.has_ended = True
        for thread in self._threads:
            thread.shutdown(wait)


class State:
    """A program's first argument, and what `run` returns. Reading from it waits for what is read."""

    def __init__(self, run: Run, listener: Listener | None = None) -> None:
        self.result: Any = None
        """What the program's function returned."""
        self._run = run
        self._listener = listener
        self._thread = run.new_thread()
        self._last: Future[tuple[Prompt, str]] = Future()
        """The prompt after the last step, and that step's text."""
        self._last.set_result(("", ""))
        self._is_chat: bool | None = None
        self._values: dict[str, Callable[[], Any]] = {}
        self._own_names: set[str] = set()

    def __iadd__(self, content: Parts | str) -> Self:
        for role, part in as_parts(content).steps:
            self._check(role, part)
            self._last = step = self._thread.submit(self._take, self._last, role, part)
            if isinstance(part, Gen | Select) and part.name is not None:
                self._name(part.name, partial(_text_of, step))
        return self

    def __getitem__(self, name: str) -> Any:
        """The text of the last gen or select of this name; after `join`, a list of the branches' texts."""
        if name not in self._values:
            raise KeyError(
                f"no gen or select is named {name!r}. There are: {', '.join(self._values) or 'none'}."
            )
        return self._values[name]()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def text(self) -> str:
        """Of a program with no roles."""
        if not isinstance(prompt := self._last.result()[0], str):
            raise OctavoError.invalid("this state is a chat. Read its messages.")
        return prompt

    @property
    def messages(self) -> list[Message]:
        """Of a program with roles, in OpenAI's form."""
        if isinstance(prompt := self._last.result()[0], str) and prompt:
            raise OctavoError.invalid("this state has no roles. Read its text.")
        return [] if isinstance(prompt, str) else copy.deepcopy(prompt)

    def fork(self, count: int) -> list["State"]:
        """Branches that begin as this state is now, and go on side by side."""
        branches = [State(self._run) for _ in range(count)]
        for branch in branches:
            branch._last, branch._is_chat, branch._values = self._last, self._is_chat, dict(self._values)
        return branches

    def join(self, branches: Iterable["State"]) -> None:
        """Waits for them. Each name that they made is then a list here, with None where one lacks it."""
        branches = list(branches)
        for branch in branches:
            branch._last.result()
        for name in set().union(*(branch._own_names for branch in branches)):
            self._name(
                name, [branch[name] if name in branch._own_names else None for branch in branches].copy
            )

    def _name(self, name: str, read: Callable[[], Any]) -> None:
        self._values[name] = read
        self._own_names.add(name)

    def _check(self, role: Role | None, part: Part) -> None:
        if self._run.has_ended:
            raise OctavoError.invalid("this state's program has ended. Add to it inside the program.")
        if role is None and isinstance(part, Image):
            raise OctavoError.invalid("an image needs a role. Put it in user().")
        if self._is_chat is (role is None):
            raise OctavoError.invalid("a prompt is plain text or a chat. Put every part in a role, or none.")
        self._is_chat = role is not None

    def _take(self, before: Future[tuple[Prompt, str]], role: Role | None, part: Part) -> tuple[Prompt, str]:
        try:
            prompt = before.result()[0]
            self._run.check()
            if isinstance(part, str | Image):
                return extend(prompt, role, part), ""
            opened = extend(prompt, role, "")
            text = self._generate(opened, part) if isinstance(part, Gen) else self._select(opened, part)
            return extend(prompt, role, text), text
        except BaseException as error:
            self._run.stop(error)
            raise

    def _generate(self, prompt: Prompt, gen: Gen) -> str:
        text = ""
        with contextlib.closing(self._run.model.generate(prompt, gen.params)) as pieces:
            for piece in pieces:
                self._run.check()
                text += piece
                if piece and self._listener:
                    self._listener(gen.name, piece)
        return text

    def _select(self, prompt: Prompt, select: Select) -> str:
        if not prompt:
            raise OctavoError.invalid(
                "select needs a prompt to score its choices after. Add some text first."
            )
        scored = self._run.model.score(prompt, select.choices)
        if not all(scored):
            raise OctavoError.invalid("a choice adds no token to the prompt. Give it some text.", "choices")
        scores = [sum(logprobs) / (len(logprobs) if select.per_token else 1) for logprobs in scored]
        text = select.choices[scores.index(max(scores))]
        if self._listener:
            self._listener(select.name, text)
        return text


def _text_of(step: Future[tuple[Prompt, str]]) -> str:
    return step.result()[1]
