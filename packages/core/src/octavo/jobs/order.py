"""Puts lines that begin alike next to each other, so that their prefix is still cached when they run."""

import json
from collections.abc import Iterable, Iterator

from octavo.jobs.lines import Line

WINDOW_LINES = 2048
WINDOW_CHARACTERS = 16 << 20

# In the order in which they decide a prompt's blocks.
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "instructions", "system", "messages", "input", "prompt")


def in_prefix_order(lines: Iterable[Line]) -> Iterator[Line]:
    """Sorts a window at a time, which bounds the memory."""
    window: list[Line] = []
    characters = 0
    for line in lines:
        window.append(line)
        characters += len(line.text)
        if len(window) == WINDOW_LINES or characters >= WINDOW_CHARACTERS:
            yield from sorted(window, key=_beginning)
            window, characters = [], 0
    yield from sorted(window, key=_beginning)


def _beginning(line: Line) -> str:
    return json.dumps([line.body.get(name) for name in _PREFIX_FIELDS], sort_keys=True, ensure_ascii=False)
