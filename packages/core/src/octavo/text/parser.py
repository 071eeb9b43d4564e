"""Splits an assistant's turn into reasoning, text and tool calls while it is being written."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from octavo.text.formats import (
    CALL_ID,
    END_THINK,
    LLAMA_FUNCTION,
    LLAMA_JSON,
    MARKER,
    PYTHON_TAG,
    THINK,
    CallFormat,
)
from octavo.text.parts import CallArguments, CallStart, Part, Reasoning, Text
from octavo.text.reader import Reader, Reading
from octavo.text.tools import TOOL_NAME

_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True, kw_only=True)
class TurnShape:
    """What a turn may hold."""

    reasoning: Literal["none", "optional", "open"] = "none"
    """Open if the prompt has begun it."""
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()
    calls_after_text: bool = True
    begins_with_call: bool = False
    """Then a call that is cut off before its name is not text."""

    @property
    def markers(self) -> list[str]:
        """The words that the parser must see, even if they are special tokens."""
        written = "" if self.reasoning == "none" else THINK + END_THINK
        if self.calls:
            written += self.calls.marker + self.calls.write([("", "")]) + CALL_ID
        return sorted(set(MARKER.findall(written)))


class TurnParser:
    """For one choice. What only looks like the start of a call, up to its name, stays text."""

    def __init__(self, shape: TurnShape) -> None:
        self._shape = shape
        self._reader = Reader()
        self._parts: list[Part] = []
        self._calls = 0
        self._reading = self._turn()

    @property
    def made_calls(self) -> bool:
        return self._calls > 0

    def feed(self, text: str) -> list[Part]:
        self._reader.text += text
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        self._reader.ended = True
        return self.feed("")

    def _turn(self) -> Reading[None]:
        reader, shape = self._reader, self._shape
        if shape.reasoning == "open" or (shape.reasoning == "optional" and (yield from reader.take(THINK))):
            yield from reader.skip()
            yield from reader.until([END_THINK], self._emitter(Reasoning))
            yield from reader.take(END_THINK)
            yield from reader.skip("\n", most=2)
        text = self._emitter(Text)
        if calls := shape.calls:
            called = yield from self._run_of_calls(calls)
            if not called and shape.begins_with_call:
                return
            if not called and calls is LLAMA_JSON:  # A prompt can make Llama use its other form.
                yield from self._run_of_calls(LLAMA_FUNCTION)
            marker = calls.marker
            while shape.calls_after_text and calls.opening and (yield from reader.until([marker], text)):
                if not (yield from self._run_of_calls(calls)):
                    start, reader.at = reader.at, reader.text.index(marker, reader.at) + len(marker)
                    text(reader.text[start : reader.at])
        yield from reader.until([], text)

    def _run_of_calls(self, calls: CallFormat) -> Reading[bool]:
        """Reads the calls that stand here, or else nothing."""
        reader, before = self._reader, self._calls
        while True:
            start = reader.at
            if not (
                (yield from self._lead_in(calls, self._calls > before)) and (yield from self._call(calls))
            ):
                reader.at = start
                break
            yield from reader.take(calls.tail.removeprefix("}"))
        if self._calls > before:
            yield from reader.take(calls.closing)
            yield from self._drop_remains(calls)
        return self._calls > before

    def _drop_remains(self, calls: CallFormat) -> Reading[None]:
        """What is left at the very end is no text if it is blank, or the markup of a cut-off call."""
        reader, start = self._reader, self._reader.at
        yield from reader.skip()
        rest = ""
        ways = [calls.tail.removeprefix("}"), (calls.separator or "") + calls.head]
        while letter := (yield from reader.peek()):
            rest += letter
            reader.at += 1
            if not any(_could_begin(rest, way.lstrip()) for way in ways):
                reader.at = start
                return

    def _lead_in(self, calls: CallFormat, follows_call: bool) -> Reading[bool]:
        reader = self._reader
        if follows_call and (yield from reader.take((calls.separator or ";").strip())):
            return True
        if not calls.opening:
            yield from reader.take(PYTHON_TAG)
            return True
        marker = calls.marker
        return (yield from reader.take(marker)) and (yield from reader.take(calls.opening[len(marker) :]))

    def _call(self, calls: CallFormat) -> Reading[bool]:
        index = self._calls
        if calls.name_in_json:
            had_arguments = yield from self._json_call(index, marked=bool(calls.opening))
        else:
            had_arguments = yield from self._named_call(index, calls.middle)
        if self._calls > index and not had_arguments:
            self._parts.append(CallArguments(index, "{}"))
        return self._calls > index

    def _named_call(self, index: int, middle: str) -> Reading[bool]:
        reader = self._reader
        yield from reader.skip()
        name = yield from self._word()
        if (yield from reader.take(CALL_ID)):
            yield from self._word()
        if not name or not (yield from reader.take(middle)):
            return False
        self._start(name)
        yield from reader.skip()
        if (yield from reader.peek()) not in ("{", ""):
            return False
        yield from reader.json_value(self._arguments(index))
        return True

    def _json_call(self, index: int, marked: bool) -> Reading[bool]:
        """The name and the arguments may come in either order, among other members."""
        reader = self._reader
        name: object = None
        arguments: str | None = None
        streamed = False
        more = yield from reader.take("{")
        while more:
            key = _load((yield from self._whole_value()))
            if not (yield from reader.take(":")):
                break
            yield from reader.skip()
            is_arguments = key in _ARGUMENT_KEYS and arguments is None
            if not marked and not is_arguments and key not in ("name", "type") and self._calls == index:
                break  # Most likely an answer in JSON, which should not be held back.
            if is_arguments and self._is_name(name, marked) and (yield from reader.peek()) == "{":
                arguments, streamed = "", True
                self._start_once(index, str(name))
                yield from reader.json_value(self._arguments(index))
            elif is_arguments:
                arguments = yield from self._whole_value()
            elif key == "name" and name is None:
                name = _load((yield from self._whole_value()))
            else:
                yield from self._whole_value()
            if self._is_name(name, marked) and (marked or arguments is not None):
                self._start_once(index, str(name))
            more = yield from reader.take(",")
        closed = yield from reader.take("}")
        if self._calls > index and arguments and not streamed:
            quoted = _load(arguments)  # Some models write the arguments as a string of JSON.
            arguments = "" if arguments == "null" else quoted if isinstance(quoted, str) else arguments
            if arguments:
                self._parts.append(CallArguments(index, arguments))
        return streamed or bool(arguments) or not closed

    def _is_name(self, name: object, marked: bool) -> bool:
        """With no marker before it, only a tool's name tells a call from an answer in JSON."""
        return isinstance(name, str) and bool(
            TOOL_NAME.fullmatch(name) if marked else name in self._shape.names
        )

    def _whole_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._reader.skip()
        yield from self._reader.json_value(pieces.append)
        return "".join(pieces)

    def _word(self) -> Reading[str]:
        word = ""
        while (letter := (yield from self._reader.peek())) and TOOL_NAME.fullmatch(word + letter):
            word += letter
            self._reader.at += 1
        return word

    def _start_once(self, index: int, name: str) -> None:
        if self._calls == index:
            self._start(name)

    def _start(self, name: str) -> None:
        self._parts.append(CallStart(self._calls, f"call_{secrets.token_hex(12)}", name))
        self._calls += 1

    def _arguments(self, index: int) -> Callable[[str], None]:
        return self._emitter(lambda text: CallArguments(index, text))

    def _emitter(self, kind: Callable[[str], Part]) -> Callable[[str], None]:
        return lambda text: self._parts.append(kind(text))


def _could_begin(text: str, markup: str) -> bool:
    """Whether the text is a prefix of the markup followed by a name."""
    name = text.removeprefix(markup)
    return markup.startswith(text) or (name != text and bool(TOOL_NAME.fullmatch(name)))


def _load(text: str) -> object:
    try:
        return json.loads(text) if text.startswith('"') else None
    except ValueError:
        return None
