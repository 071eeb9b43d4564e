"""Pillow is an extra. Without it, a model that takes images still serves text."""

from importlib.util import find_spec

HOW_TO_INSTALL = "images need Pillow. Run `pip install 'octavo-core[images]'`, and start again."


def has_pillow() -> bool:
    return find_spec("PIL") is not None
