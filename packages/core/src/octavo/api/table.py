"""Answers a table's rows a batch at a time, which is what Ray Data's `map_batches` asks of a class."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from octavo.api.base import BaseLLM, gather_all
from octavo.api.frontend import check_params
from octavo.api.streams import Events
from octavo_protocol import OctavoError, SamplingParams

_ADDED = ("answer", "finish_reason", "error")


class BatchGenerator:
    def __init__(
        self,
        model: str | os.PathLike[str],
        params: SamplingParams | None = None,
        *,
        column: str = "prompt",
        **settings: Any,
    ) -> None:
        """Each cell of `column` is a text, token ids or a chat. Every engine setting is a keyword."""
        check_params(params)
        if params and params.n > 1:
            raise OctavoError.invalid("a row has one answer. Repeat the row, and leave n out.", "n")
        self._params, self._column = params, column
        self._llm = BaseLLM(model, **settings)
        self._llm._frontend.adapters.use_the_only_one()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the columns `answer`, `finish_reason` and `error`. A bad row fails alone."""
        if self._column not in batch:
            raise OctavoError.invalid(
                f"the table has no column {self._column!r}. Pass one of {list(batch)}.", "column"
            )
        if taken := next((name for name in _ADDED if name in batch), None):
            raise OctavoError.invalid(f"the table has a column {taken!r}, which would be lost. Rename it.")
        cells, frontend = batch[self._column], self._llm._frontend
        rows, started = [("", "error", "")] * len(cells), {}
        with contextlib.ExitStack() as stack:
            for at, cell in enumerate(cells):
                try:
                    prompt = cell.tolist() if hasattr(cell, "tolist") else cell
                    request = self._llm._stream_request(prompt, self._params, None)
                    started[at] = request, stack.enter_context(Events(frontend, [request]))
                except OctavoError as error:
                    rows[at] = "", "error", error.message
            for at, (request, events) in started.items():
                try:
                    (done,) = gather_all([request], events)
                    rows[at] = done.text, done.finish_reason, ""
                except OctavoError as error:
                    rows[at] = "", "error", error.message
        if frontend.failure:  # No row's fault: the batch can be tried again elsewhere.
            raise OctavoError.from_info(frontend.failure)
        return {**batch, **{name: [row[at] for row in rows] for at, name in enumerate(_ADDED)}}
