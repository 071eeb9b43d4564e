"""The one generation path: protocol requests in, stream events out. Every API is a thin layer over it."""

import dataclasses
import functools
import itertools
import logging
import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from octavo.api.adapters import Adapters
from octavo.api.admission import Admission
from octavo.api.answer import Answer, Sink
from octavo.api.vectors import Vectors
from octavo.config.settings import EngineSettings
from octavo.engine.link import EngineProcess, EngineThread
from octavo.engine.messages import (
    Abort,
    AdapterId,
    Command,
    Done,
    EngineStats,
    Input,
    LoadAdapter,
    Pool,
    Report,
    ResetPrefixCache,
    Submit,
    Update,
    UpdateWeights,
    Vocabulary,
)
from octavo.models.folder import find_adapter, find_model
from octavo.models.generation import GenerationDefaults
from octavo.text.grammar import check_grammar
from octavo.text.style import ChatStyle, recognise
from octavo.text.tokenizer import MOST_TOKENS_OVER, Tokenizer, too_long
from octavo_protocol import ErrorCode, ErrorInfo, OctavoError, Request, SamplingParams, StructuredOutputs

if TYPE_CHECKING:
    from octavo.text.images.prompts import ImagePrompts

Prompt = str | Sequence[int]
Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
Messages = Sequence[Mapping[str, Any]]

log = logging.getLogger(__name__)


def check_params(params: object) -> None:
    if not isinstance(params, SamplingParams | None):
        raise OctavoError.invalid(
            f"params must be a SamplingParams, not a {type(params).__name__}.", "params"
        )


def _not_a_prompt() -> OctavoError:
    return OctavoError.invalid("a prompt is a string or a list of token ids.", "prompt")


def _weights(source: Weights) -> Path | dict[str, Any]:
    if isinstance(source, str | os.PathLike):
        return find_model(os.fspath(source))
    try:
        return dict(source)
    except (TypeError, ValueError):
        raise OctavoError.invalid("weights are a folder, or tensors by name as in a state_dict().") from None


class Frontend:
    """Safe to use from several threads. Only what changes the model waits for the engine."""

    def __init__(
        self,
        model: str,
        settings: EngineSettings,
        *,
        own_process: bool = False,
        on_failure: Callable[[ErrorInfo], None] | None = None,
    ) -> None:
        """With `own_process` the engine runs in a child, so that no work here can hold its GIL."""
        self.settings = settings
        self.stats = EngineStats()
        self.failure: ErrorInfo | None = None
        self._on_failure = on_failure
        self._answers: dict[int, Answer | Vectors] = {}
        self._open_choices = 0
        self._process_id = os.getpid()
        self._keys = itertools.count()
        self._lock = threading.RLock()
        self._shared_vocabulary = False
        self._adapters = Adapters()
        self._updating = threading.Lock()
        self._held: list[Submit] | None = None  # Submitted while the weights wait to be updated.
        self._progress = threading.Condition(self._lock)
        self._orders: dict[int, Future[Done]] = {}
        self.images: ImagePrompts | None = None

        trusted, weights = settings.trust_remote_code, settings.load_format != "random"
        self.folder = find_model(model, settings.revision, weights=weights, code=trusted)
        adapters = [(name, find_adapter(source)) for name, source in settings.adapters]
        self._link = (EngineProcess if own_process else EngineThread)(self.folder, settings, self._receive)
        try:
            has_tokenizer = Tokenizer.exists_in(self.folder)
            self._tokenizer = (
                Tokenizer(self.folder, settings.chat_template, trusted) if has_tokenizer else None
            )
            self.info = self._link.wait_until_ready()
            if self._tokenizer:
                self._tokenizer.context = self.info.max_context
            if self._tokenizer and self.info.takes_images:
                from octavo.text.images import prompts

                self.images = prompts.ImagePrompts(self.folder, settings, self._tokenizer)
            self._admission = Admission(self.info, GenerationDefaults.read(self.folder), self._tokenizer)
            # Reading a vocabulary holds the engine's GIL for a moment: a server spends it before any stream.
            if own_process and self._tokenizer and self._admission.eos_tokens and not self.info.recipe:
                self._share_vocabulary()
            for name, folder in adapters:
                self.load_lora(name, str(folder))
        except BaseException:
            self.close()
            raise

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise OctavoError.invalid(
                "this model has no tokenizer. Send token ids instead of text.", "prompt"
            )
        return self._tokenizer

    @functools.cached_property
    def chat_style(self) -> ChatStyle:
        self._check_generates()
        return recognise(self.tokenizer)

    def request(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> Request:
        """Tokenizes text and compiles structured outputs, which can take a while. Ids stay as they are."""
        self._check_generates()
        check_params(params)
        if isinstance(prompt, bytes | bytearray | Mapping):
            raise _not_a_prompt()
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt) if prompt else []
        else:
            try:
                ids = list(map(operator.index, prompt))
            except TypeError:
                raise _not_a_prompt() from None
        if not ids:
            raise OctavoError.invalid("the prompt is empty. Send at least one token.", "prompt")
        if len(ids) > self.info.max_context + MOST_TOKENS_OVER:  # Validating them would hold the GIL.
            raise too_long(len(ids), self.info.max_context)
        try:
            sampling = self._compile(params or SamplingParams())
            return Request(prompt_token_ids=tuple(ids), sampling=sampling, **fields)
        except ValidationError as error:
            raise OctavoError.from_validation(error) from None

    def submit(self, requests: Sequence[Request], sinks: Iterable[Sink]) -> list[int]:
        """Starts all of the requests together, or raises and starts none. Returns keys for `abort`."""
        self._check_process()
        self._check_generates()
        submits = [self._admission.admit(next(self._keys), request) for request in requests]
        if any(submit.grammar for submit in submits):
            self._share_vocabulary()
        choices = sum(request.sampling.n for request in requests)
        with self._lock:
            if self.failure:
                raise OctavoError.from_info(self.failure)
            self._check_queue(choices)
            if self.images:
                self.images.check_room(requests, (answer.images for answer in self._answers.values()))
            submits = [
                dataclasses.replace(submit, adapter=self._adapters.find(name))
                if (name := submit.request.lora)
                else submit
                for submit in submits
            ]
            self._open_choices += choices
            for submit, sink in zip(submits, sinks, strict=False):
                self._answers[submit.key] = Answer(submit, self._tokenizer, sink)
            if self._held is None:
                self._link.send(submits)
            else:
                self._held += submits
        return [submit.key for submit in submits]

    def submit_inputs(self, request: Request, inputs: list[Input], vectors: Vectors) -> int:
        """`submit`, for an engine with a recipe."""
        self._check_process()
        with self._lock:
            if self.failure:
                raise OctavoError.from_info(self.failure)
            self._check_queue(len(inputs))
            self._open_choices += len(inputs)
            self._answers[key := next(self._keys)] = vectors
            self._link.send([Pool(key, request, inputs)])
        return key

    def abort(self, keys: Iterable[int]) -> None:
        """Ends those of the requests that are still open."""
        with self._lock:
            for key in keys:
                self._cut_short(key, None)

    def reset_prefix_cache(self) -> None:
        """Requests submitted after this call find nothing that was cached before it."""
        self._link.send([ResetPrefixCache()])

    @property
    def adapter_names(self) -> list[str]:
        with self._lock:
            return self._adapters.names

    def load_lora(self, name: str, source: str) -> None:
        """Waits until requests can name it."""
        self._check_generates("takes no adapters")
        with self._lock:
            self._adapters.reserve(name)
        key, adapter = next(self._keys), None
        try:
            adapter = AdapterId(key, self._order(key, LoadAdapter(key, find_adapter(source))))
        finally:
            with self._lock:
                self._adapters.settle(name, adapter)

    def unload_lora(self, name: str) -> None:
        """Open requests keep it until they end."""
        with self._lock:
            self._adapters.unload(name)
            self._drop_unused_adapters()

    def update_weights(self, source: Weights) -> None:
        """Waits for the open requests. Later ones wait for it."""
        self._check_generates("takes no new weights")
        key = next(self._keys)
        order = UpdateWeights(key, _weights(source))
        with self._updating:
            try:
                with self._lock:
                    self._held, earlier = [], set(self._answers)
                    self._progress.wait_for(lambda: self._answers.keys().isdisjoint(earlier))
                self._order(key, order)
            finally:
                with self._lock:
                    self._link.send([submit for submit in self._held or () if submit.key in self._answers])
                    self._held = None

    def close(self) -> None:
        if os.getpid() != self._process_id:
            return  # A forked child, at its exit, must leave its parent's engine alone.
        self._fail(ErrorInfo(code=ErrorCode.UNAVAILABLE, message="the engine was closed."))
        self._link.close()

    def _check_process(self) -> None:
        if os.getpid() != self._process_id:
            raise OctavoError(
                ErrorCode.UNAVAILABLE,
                "the engine's threads do not survive a fork. Load the model in this process.",
            )

    def _check_generates(self, lack: str = "does not generate") -> None:
        if recipe := self.info.recipe:
            kind, uses = ("a classifier", "classify") if recipe.labels else ("an embedding model", "embed")
            raise OctavoError.invalid(
                f"this is {kind}, which {lack}. Use it to {uses} or to rerank.", "model"
            )

    def _order(self, key: int, command: Command) -> str:
        self._check_process()
        with self._lock:
            if self.failure:
                raise OctavoError.from_info(self.failure)
            answer = self._orders[key] = Future()
            self._link.send([command])
        if (done := answer.result()).error:
            raise OctavoError.from_info(done.error)
        return done.result

    def _drop_unused_adapters(self) -> None:
        for drop in self._adapters.sweep(answer.adapter for answer in self._answers.values()):
            self._link.send([drop])

    def _compile(self, params: SamplingParams) -> SamplingParams:
        grammar = self._admission.grammar(params)
        if grammar is None:
            return params
        check_grammar(grammar)
        self._share_vocabulary()
        return dataclasses.replace(params, structured_outputs=StructuredOutputs(grammar=grammar))

    def _share_vocabulary(self) -> None:
        with self._lock:
            if not self._shared_vocabulary:
                self._link.send([Vocabulary(self.tokenizer.to_json(), self._admission.eos_tokens)])
                self._shared_vocabulary = True

    def _check_queue(self, choices: int) -> None:
        if self.settings.max_queued is None:
            return
        limit = self.info.max_running + self.settings.max_queued
        if choices > limit:
            raise OctavoError.invalid(
                f"{choices} answers were asked for at once; at most {limit} can be open. "
                "Ask for fewer, or raise --max-queued."
            )
        if self._open_choices + choices > limit:
            raise OctavoError(
                ErrorCode.RESOURCE_EXHAUSTED,
                f"the queue is full: {self._open_choices} answers are open. "
                "Retry later, or raise --max-queued.",
            )

    def _receive(self, report: Report) -> None:
        if isinstance(report, ErrorInfo):
            if self._fail(report) and self._on_failure:
                self._on_failure(report)
            return
        if isinstance(report, Done):
            with self._lock:
                if answer := self._orders.pop(report.key, None):
                    answer.set_result(report)
            return
        self.stats = report.stats
        with self._lock:
            for update in report.updates:
                try:
                    self._apply(update)
                except Exception as error:  # A failure ends one request.
                    log.exception("could not deliver a request's tokens")
                    self._cut_short(update.key, ErrorInfo(code=ErrorCode.INTERNAL, message=repr(error)))
            self._drop_unused_adapters()
            self._progress.notify_all()

    def _apply(self, update: Update) -> None:
        answer = self._answers.get(update.key)
        if answer is None or update.choice not in answer.open:
            return  # Made after a stop string or an abort.
        answer.update(update)
        if update.choice not in answer.open:
            self._open_choices -= 1
            if not update.finish_reason:
                self._link.send([Abort(update.key, update.choice)])
            if not answer.open:
                self._answers.pop(update.key, None)

    def _cut_short(self, key: int, error: ErrorInfo | None) -> None:
        if answer := self._answers.pop(key, None):
            self._open_choices -= len(answer.open)
            self._link.send([Abort(key)])
            answer.cut_short(error)

    def _fail(self, error: ErrorInfo) -> bool:
        """Returns whether this was the first failure."""
        with self._lock:
            if self.failure:
                return False
            self.failure = error
            for key in list(self._answers):
                self._cut_short(key, error)
            self._progress.notify_all()
            while self._orders:
                key, answer = self._orders.popitem()
                answer.set_result(Done(key, error=error))
            return True
