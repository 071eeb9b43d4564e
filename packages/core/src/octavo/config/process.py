"""Tuning for the processes that are Octavo's own. The library leaves its host's alone."""

import gc


def collect_garbage_seldom() -> None:
    """Imports and tokens make many objects and few cycles. Collecting would be a tenth of a start."""
    gc.set_threshold(50_000)
