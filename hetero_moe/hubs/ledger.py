"""What each download uses in the hubs' caches, and which of those files we put there.

Other programs fill those caches too. So a file is ours only once we have made it, and for as long as it stays as we
made it. kept.py removes no others.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from hetero_moe.host.folders import cache_home, cache_is_writable, name_for, read_record, write_record

_FOLDER = ".downloads"


class Download(BaseModel):
    """One commit of one model."""

    version: Literal[2] = 2
    name: str
    model: str = ""  # equal for all spellings of the name
    folder: Path | None = None  # the commit's
    files: list[Path]  # all that it uses or will use, whoever made them
    is_outdated: bool = False  # a later commit has taken its place

    @property
    def record(self) -> Path:
        return cache_home() / _FOLDER / f"{name_for(self.model, self.name, self.files)}.json"


class _FirstFormat(BaseModel):
    """It listed a download's links and partial files before they were fetched."""

    version: Literal[1]
    name: str
    files: list[Path]


def downloads() -> list[Download]:
    if cache_is_writable():
        _migrate()
    records = sorted(cache_home().glob(f"{_FOLDER}/*.json"))
    return [download for path in records if (download := read_record(path, Download))]


def note_download(name: str, model: str, folder: Path, files: Iterable[Path]) -> None:
    """Call it before fetching, so that what an interrupted download leaves is listed too."""
    name = next((each.name for each in downloads() if each.model == model), name)
    download = Download(name=name, model=model, folder=folder, files=list(files))
    write_record(download.record, download)


def note_outdated(model: str, current: Path) -> None:
    for download in downloads():
        if download.model == model and download.folder != current:
            write_record(download.record, download.model_copy(update={"is_outdated": True}))


def mark_own(path: Path) -> None:
    if cache_is_writable():
        _mark(path).parent.mkdir(parents=True, exist_ok=True)
        _mark(path).write_text(_stamp(path.lstat()))


def is_own(path: Path) -> bool:
    """The hub's client may have moved our file, and left a link to it in its place."""
    with suppress(OSError):
        mark = _mark(path).read_text()
        return mark == _stamp(path.lstat()) or mark == _stamp(path.stat())
    return False


def forget(path: Path) -> None:
    _mark(path).unlink(missing_ok=True)


def _mark(path: Path) -> Path:
    return cache_home() / _FOLDER / "own" / name_for(path)


def _stamp(status: os.stat_result) -> str:
    return f"1 {status.st_size} {status.st_mtime_ns}"  # the first is the format's version


def _migrate() -> None:
    """A download that left a partial file never ended, so another program may have fetched the rest of its list."""
    for record in cache_home().glob(f"{_FOLDER}/*.json"):
        if not (old := read_record(record, _FirstFormat)):
            continue
        present = [path for path in old.files if os.path.lexists(path)]
        own = [path for path in present if path.suffix == ".incomplete"] or present
        own += [Path(os.path.normpath(path.parent / path.readlink())) for path in own if path.is_symlink()]
        for path in filter(os.path.lexists, own):
            mark_own(path)
        download = Download(name=old.name, files=own)
        write_record(download.record, download)
        record.unlink(missing_ok=True)
