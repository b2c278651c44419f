"""A batch's output. It is also the record of what is done, so a run that was killed goes on from it."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from hetero_moe.api.batch.rows import ID_PREFIX, Row
from hetero_moe.api.error_replies import Refusal, openai_error
from hetero_moe.api.http import to_json
from hetero_moe.errors import InputError
from hetero_moe.text.conversation import Json

_OPENING = f'{{"id":"{ID_PREFIX}'.encode()  # of each of our lines
_VERSION = 1  # of what we add to OpenAI's format


class ModelIdentity(NamedTuple):
    """What tells one model's replies from another's."""

    name: str
    weights: str  # a digest, since many models' folders are called `merged`


class Results:
    def __init__(self, file: IO[bytes], model: ModelIdentity, done: set[str]) -> None:
        self._file = file
        self._model = model
        self.done = done  # the ids of the rows that earlier runs have answered

    def add_reply(self, row: Row, body: Json) -> None:
        self._add(row, 200, body, None)

    def add_failure(self, row: Row, refusal: Refusal) -> None:
        """OpenAI's readers look for the reason in the response, and vLLM's in `error`."""
        error = {"code": refusal.code, "message": refusal.message, "line": row.line}
        self._add(row, refusal.status, openai_error(*refusal), error)

    def _add(self, row: Row, status: int, body: Json, error: Json | None) -> None:
        response = {"status_code": status, "request_id": row.id, "body": body}
        result = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        result["hetero_moe"] = {"version": _VERSION, "weights": self._model.weights}
        self._file.write(f"{to_json(result)}\n".encode())
        self._file.flush()


@contextmanager
def open_results(path: Path, ids: Container[str], model: ModelIdentity) -> Iterator[Results]:
    """Keeps the replies that the file has. Its failures and a torn last line are dropped, since those rows run again.
    A file with anything but this model's results for these ids is refused, and left as it is."""
    with ExitStack() as stack:
        if path.exists() and not path.is_file():  # a pipe or a terminal
            yield Results(stack.enter_context(path.open("wb")), model, set())
            return
        file: IO[bytes] = stack.enter_context(path.open("a+b"))
        _lock(file, path)
        file.seek(0)
        kept = [_reply_id(line, f"{path}, line {number}", ids, model) for number, line in enumerate(file, 1)]
        if not all(kept) or not _ends_a_line(file):
            file = stack.enter_context(_replaced(path.resolve(), file, kept))
        yield Results(file, model, set(filter(None, kept)))
        os.fsync(file.fileno())


def _lock(file: IO[bytes], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{path}: another run is writing to it") from None


def _ends_a_line(file: IO[bytes]) -> bool:
    size = os.fstat(file.fileno()).st_size
    return not size or os.pread(file.fileno(), 1, size - 1) == b"\n"


def _reply_id(line: bytes, place: str, ids: Container[str], model: ModelIdentity) -> str | None:
    """None for a line that is to be dropped."""
    start = line.rstrip(b"\0")[: len(_OPENING)]  # a power cut can leave zeros at a file's end
    if not line.strip() or (not line.endswith(b"\n") and _OPENING.startswith(start)):
        return None
    try:
        result = json.loads(line)
        id = result["id"]
        has_our_id = id.startswith(ID_PREFIX)
        if has_our_id and result["error"]:
            return None
        added = result["hetero_moe"]
        is_ours = has_our_id and added["version"] == _VERSION
        answered_by = ModelIdentity(result["response"]["body"]["model"], added["weights"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_ours = False
    if not is_ours and start == _OPENING:
        raise InputError(f"{place}: this result is damaged, or another program's; remove the line to run its row again")
    if not is_ours:
        raise InputError(f"{place}: this is no result of run-batch; name another output file")
    if id not in ids:
        raise InputError(
            f"{place}: the input has lost or changed the request that this answers, {result.get('custom_id')!r}; "
            "remove the line, or name another output file"
        )
    name = answered_by.name
    if name != model.name:
        raise InputError(f"{place}: this is from {name}, and not from {model.name}; name another output file")
    if answered_by.weights != model.weights:
        raise InputError(f"{place}: this is from other weights that were called {name}; name another output file")
    return str(id)


@contextmanager
def _replaced(path: Path, old: IO[bytes], kept: list[str | None]) -> Iterator[IO[bytes]]:
    """A copy with only the kept lines takes the file's place at once, so that a kill meanwhile loses nothing."""
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    with os.fdopen(descriptor, "wb") as new:
        try:
            _lock(new, path)
            old.seek(0)
            new.writelines(line.rstrip() + b"\n" for line, id in zip(old, kept, strict=True) if id)
            new.flush()
            os.fsync(descriptor)
            shutil.copymode(path, name)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)
        yield new
