"""A model's text on standard output."""

import re
import sys
from collections.abc import Iterable

from octavo_protocol import Delta

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_answer(deltas: Iterable[Delta], pieces: list[str]) -> None:
    """Also collects the text in `pieces`, which keeps what was said if the user interrupts."""
    terminal = sys.stdout.isatty()
    try:
        for delta in deltas:
            pieces.append(delta.text)
            # A model must not be able to send commands to the terminal.
            print(_CONTROL_CHARACTERS.sub("", delta.text) if terminal else delta.text, end="", flush=True)
    finally:
        if pieces:
            print()
