"""A file of requests, read a line at a time: OpenAI's batch lines, or plain ones."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from octavo_protocol import OctavoError

Json = dict[str, Any]

MAX_LINE_LENGTH = 8 << 20
MAX_LINES = 1 << 27
MAX_CUSTOM_ID_LENGTH = 512

_ENVELOPE = ("custom_id", "method", "url", "body")
_PLAIN_URLS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}

# No valid text decodes to half of a surrogate pair, so a line with bad bytes fails alone.
_UNDECODABLE = "\ud800"
codecs.register_error("octavo.mark", lambda error: (_UNDECODABLE, error.end))


@dataclass(slots=True)
class Line:
    number: int
    """As an editor counts: from 1, blank lines included."""
    text: str
    custom_id: str | int | None = None
    url: str = ""
    body: Json = field(default_factory=dict)
    is_plain: bool = False
    fault: OctavoError | None = None


def read_texts(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, after their numbers. One that is too long is cut just over the limit."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        with io.TextIOWrapper(raw, encoding, "octavo.mark") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
                if number > MAX_LINES:
                    raise OctavoError.invalid(f"the input has over {MAX_LINES} lines. Split it.")
                if len(text) > MAX_LINE_LENGTH and not text.endswith("\n"):
                    while file.readline(MAX_LINE_LENGTH)[-1:] not in ("", "\n"):
                        pass
                    yield number, text
                elif text := text.lstrip("\ufeff").strip():  # Joined files have a BOM in the middle.
                    yield number, text


def parse_line(number: int, text: str) -> Line:
    line = Line(number, text)
    try:
        _fill(line, _load(text))
    except OctavoError as error:
        line.fault = error.with_traceback(None)
    return line


def _load(text: str) -> Json:
    if len(text) > MAX_LINE_LENGTH:
        raise OctavoError.invalid(f"the line has over {MAX_LINE_LENGTH} characters. Shorten it.")
    if _UNDECODABLE in text:
        raise OctavoError.invalid("the line has bytes that are not valid text. Save the file as UTF-8.")
    try:
        values = from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        problem = str(error).replace("line 1 ", "")
        raise OctavoError.invalid(
            f"not valid JSON: {problem}. Write one whole object on each line."
        ) from None
    if not isinstance(values, dict):
        raise OctavoError.invalid("not a JSON object. Write one object on each line, with no list around.")
    return values


def _fill(line: Line, values: Json) -> None:
    label = values.pop("custom_id" if "custom_id" in values else "id", None)
    if type(label) not in (str, int, type(None)) or len(str(label)) > MAX_CUSTOM_ID_LENGTH:
        raise OctavoError.invalid(
            f"custom_id must be a whole number, or a text of up to {MAX_CUSTOM_ID_LENGTH} characters.",
            "custom_id",
        )
    line.custom_id = label
    if "body" not in values and "url" not in values:
        for key, url in _PLAIN_URLS.items():
            if values.get(key) is not None:
                line.url, line.body, line.is_plain = url, values, True
                return
        raise OctavoError.invalid("the line needs `prompt`, or `messages`, or `url` and `body`.")
    if unknown := next((key for key in values if key not in _ENVELOPE), None):
        raise OctavoError.invalid(
            f"{unknown[:100]!r} is none of {', '.join(_ENVELOPE)}. Move it into body.", unknown
        )
    if values.get("method", "POST") != "POST":
        raise OctavoError.invalid("method must be POST.", "method")
    if not isinstance(values.get("url"), str):
        raise OctavoError.invalid("url must name a route, such as /v1/chat/completions.", "url")
    if not isinstance(values.get("body"), dict):
        raise OctavoError.invalid("body must be a JSON object.", "body")
    line.url, line.body = values["url"], values["body"]
