"""Guides from grammars. Compiling and masks run on threads of their own, with the GIL released."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from octavo.engine.messages import Compiled, Submit, Vocabulary
from octavo_protocol import ErrorCode, OctavoError

_COMPILING_THREADS = 4  # A slow grammar takes one, and leaves the rest to others.
_KEPT_GRAMMARS = 32
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarGuide:
    """One choice's place in its grammar. Its next mask is begun as soon as its last token is known."""

    def __init__(
        self, matcher: LLMatcher, first_mask: NDArray[np.int32], drawable: int, masks: Executor
    ) -> None:
        self._matcher = matcher
        self._drawable = drawable
        self._masks = masks
        self._mask: NDArray[np.int32] | Future[NDArray[np.int32]] = first_mask

    def mask(self) -> NDArray[np.int32]:
        if isinstance(begun := self._mask, Future):
            # One that is still queued may be behind a slow one.
            self._mask = _next_mask(self._matcher, self._drawable) if begun.cancel() else begun.result()
            return self._mask
        return begun

    def accept(self, token: int) -> list[int]:
        self.mask()  # The matcher serves one thread at a time.
        self._matcher.consume_token(token)
        forced = self._matcher.compute_ff_tokens()
        if forced:
            self._matcher.consume_tokens(forced)
        _raise_if_failed(self._matcher)
        if max(forced, default=0) >= self._drawable:
            raise _unusable("it forces a token that the model does not have")
        self._mask = self._masks.submit(_next_mask, self._matcher, self._drawable)
        return forced


class Grammars:
    """For the engine's thread alone. `announce` is called on another, and must lead to `take`."""

    def __init__(self, announce: Callable[[Compiled], None]) -> None:
        self._announce = announce
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS, "octavo-grammar")
        self._masks = ThreadPoolExecutor(1, "octavo-mask")
        self._tokenizer: Future[LLTokenizer] = Future()
        self._pending: dict[int, Future[list[GrammarGuide]]] = {}
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(self._compile_anew)

    def load(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = self._compiling.submit(_build_tokenizer, vocabulary)

    def begin(self, submit: Submit) -> None:
        future = self._pending[submit.key] = self._compiling.submit(self._guides, submit)
        future.add_done_callback(lambda _: self._announce(Compiled(submit)))

    def abort(self, key: int) -> None:
        if future := self._pending.pop(key, None):
            future.cancel()

    def take(self, compiled: Compiled) -> list[GrammarGuide] | None:
        """A guide for each choice, or None if the request was aborted meanwhile. Raises if it has none."""
        future = self._pending.pop(compiled.submit.key, None)
        if future is None:
            return None
        if (error := future.exception()) and not isinstance(error, OctavoError):
            raise OctavoError(ErrorCode.INTERNAL, f"the grammar could not be compiled: {error!r}")
        return future.result()

    def close(self) -> None:
        for threads in (self._compiling, self._masks):
            threads.shutdown(wait=False, cancel_futures=True)

    def _guides(self, submit: Submit) -> list[GrammarGuide]:
        matcher, mask = self._compile(submit.grammar or "", submit.drawable)
        # Deep copies share no cache, so that whether one meets a limit does not depend on the others.
        return [
            GrammarGuide(matcher.deep_copy(), mask, submit.drawable, self._masks)
            for _ in range(submit.request.sampling.n)
        ]

    def _compile_anew(self, grammar: str, drawable: int) -> tuple[LLMatcher, NDArray[np.int32]]:
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=_LIMITS)
        return matcher, _next_mask(matcher, drawable)


class _Speller:
    """Tokenizes forced text. The model's tokenizer alone may normalize it, or find a control token in it."""

    bos_token_id = None

    def __init__(self, plain: LLTokenizer) -> None:
        self._plain = plain
        self.eos_token_id = plain.eos_token
        self.tokens = [plain.decode_bytes([token]) for token in range(plain.vocab_size)]
        self.special_token_ids = list(filter(plain.is_special_token, range(plain.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._plain.tokenize_bytes(text)
        if self._plain.decode_bytes(tokens) == text and not any(map(self._plain.is_special_token, tokens)):
            return tokens
        return self._plain.greedy_tokenize(text.decode())


def _build_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    eos = sorted(vocabulary.eos_tokens)
    try:
        if not vocabulary.tokenizer_json:  # llguidance would take it for a path.
            raise ValueError("it has no tokenizer.json form.")
        plain = LLTokenizer(vocabulary.tokenizer_json, eos_token=eos, slices=[])
        return LLTokenizer(TokenizerWrapper(_Speller(plain)), eos_token=eos)
    except BaseException as error:  # A panic in Rust is no Exception.
        raise OctavoError.invalid(
            f"this model's tokenizer cannot be used with grammars: {error}", "structured_outputs"
        ) from None


def _next_mask(matcher: LLMatcher, drawable: int) -> NDArray[np.int32]:
    bits = matcher.compute_bitmask()
    _raise_if_failed(matcher)
    if len(bits) * 8 > drawable:
        whole = drawable // 32 * 4
        last = int.from_bytes(bits[whole : whole + 4], "little") & (1 << drawable % 32) - 1
        bits = bits[:whole] + last.to_bytes(4, "little") * bool(drawable % 32)
    if bits == bytes(len(bits)):
        raise _unusable("no token of the model can come next")
    return np.frombuffer(bits, np.int32)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _unusable(matcher.get_error().strip().partition("\n")[0][:400])


def _unusable(reason: str) -> OctavoError:
    return OctavoError.invalid(
        f"the grammar cannot be followed: {reason}. Correct or simplify it.", "structured_outputs"
    )
