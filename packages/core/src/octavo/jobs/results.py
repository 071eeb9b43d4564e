"""A job's output, which is also its only record.

A row is appended as its answer ends. Its id is a digest of the job and of its line, so a later run can tell
which lines are done, and that they are still the same lines.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json, to_json

from octavo.jobs.lines import Json, Line, read_texts
from octavo_protocol import OctavoError

VERSION = 1
"""Of the rows. It is in each one's id."""

_ID = "batch_req_"
_ROW_START = b'{"id":"%b' % _ID.encode()
_MISSING = -1


class Results:
    """Opening keeps the answers that are there. It drops a row that a kill cut short, and those of errors."""

    def __init__(self, path: Path, source: Path, job: str, *, keep_errors: bool = False) -> None:
        """`job` names what decides the answers beside the lines, such as the model.

        `keep_errors` is for a job that will try no line again.
        """
        self.source = source
        self.total = self.completed = self.failed = last = 0
        for last, _ in read_texts(source):  # noqa: B007
            self.total += 1
        self._path = path
        self._job = job
        self._offsets = array("q", [_MISSING]) * (last + 1)
        self._file = _open_locked(path)
        try:
            if self._file.seek(0, os.SEEK_END):
                self._recover(keep_errors)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    @property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def is_done(self, number: int) -> bool:
        if number >= len(self._offsets):
            raise OctavoError.invalid(f"{self.source} grew while the job ran. Run it again for the rest.")
        return self._offsets[number] != _MISSING

    def add(self, line: Line, response: Json | None, error: Json | None) -> None:
        row = {"id": self._row_id(line.number, line.text), "line": line.number, "custom_id": line.custom_id}
        self._offsets[line.number] = self.size
        self._file.write(to_json(row | {"response": response, "error": error}, ensure_ascii=True) + b"\n")
        self._file.flush()
        self._count(error)

    def rows(self, *, failed: bool | None = None) -> Iterator[bytes]:
        """In the order of the lines: all, or those of one kind."""
        for offset in self._offsets:
            if offset != _MISSING:
                row = self._row_at(offset)
                if failed is None or failed != row.endswith(b',"error":null}\n'):
                    yield row

    def sort(self) -> None:
        """Replaces the file, in one step, with its rows in the order of the lines."""
        path = self._path.resolve()
        draft = path.with_name(f".{path.name}.sorting")
        draft.unlink(missing_ok=True)
        with contextlib.ExitStack() as undo:
            new = undo.enter_context(_open_locked(draft))
            undo.callback(draft.unlink, missing_ok=True)
            shutil.copymode(path, draft)
            for number, offset in enumerate(self._offsets):
                if offset != _MISSING:
                    self._offsets[number] = new.tell()
                    new.write(self._row_at(offset))
            new.flush()
            os.fsync(new.fileno())
            draft.replace(path)
            undo.pop_all()
        self._file.close()
        self._file = new

    def _count(self, error: Json | None) -> None:
        self.failed += error is not None
        self.completed += error is None

    def _recover(self, keep_errors: bool) -> None:
        self._file.seek(0)
        offset = 0
        while data := self._file.readline():
            written = data.rstrip(b"\0")  # A power cut may leave zeros at the end.
            is_cut = not data.endswith(b"\n") and _ROW_START.startswith(written[: len(_ROW_START)])
            row = self._parse(data) if data.strip() and not is_cut else None
            if row and (row["error"] is None or keep_errors):
                if row["line"] >= len(self._offsets) or self.is_done(row["line"]):
                    raise self._other_job()
                self._offsets[row["line"]] = offset
                self._count(row["error"])
            offset += len(data)
        matching = sum(
            from_json(self._row_at(self._offsets[number]))["id"] == self._row_id(number, text)
            for number, text in read_texts(self.source)
            if self.is_done(number)
        )
        if matching != self.completed + self.failed:
            raise self._other_job()
        self.sort()

    def _parse(self, data: bytes) -> Json:
        try:
            row: Json = from_json(data)
            is_row = row["id"].startswith(_ID) and type(row["line"]) is int and row["line"] > 0
        except (ValueError, LookupError, TypeError, AttributeError):
            is_row = False
        if not is_row or "error" not in row:
            raise OctavoError.invalid(f"{self._path} is not the output of a job. Delete it, or name another.")
        if not row["id"].startswith(f"{_ID}v{VERSION}_"):
            raise OctavoError.invalid(f"{self._path} is of a version other than {VERSION}. Upgrade Octavo.")
        return row

    def _other_job(self) -> OctavoError:
        return OctavoError.invalid(
            f"{self._path} has answers to other lines, or from another model or other flags. "
            "Delete it, or name another output."
        )

    def _row_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _row_id(self, number: int, text: str) -> str:
        digest = hashlib.sha256(f"{self._job}\n{number} {text}".encode(errors="surrogatepass"))
        return f"{_ID}v{VERSION}_{digest.hexdigest()[:24]}"


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise OctavoError.invalid(f"another job is writing {path}. Wait for it, or name another.") from None
    return file
