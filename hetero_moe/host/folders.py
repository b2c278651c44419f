"""Folders for what outlives the process, and files in them that several processes may use at once."""

import fcntl
import json
import logging
import os
import shutil
import stat
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import BaseModel

from hetero_moe.errors import InputError

log = logging.getLogger(__name__)

Record = TypeVar("Record", bound=BaseModel)


def private_name(name: str) -> str:
    return f"hetero-moe-{name}-{os.getuid()}"


def private_folder(parent: Path, name: str, flag: str) -> Path:
    """Makes a folder for a cache. We trust what is in it, and it reveals prompts, so it must be this user's alone."""
    folder = parent.expanduser().absolute() / private_name(name)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise InputError(f"{flag} {parent}: {error.strerror}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise InputError(f"{flag}: {folder} is not a folder of this user's alone; remove it, or `chmod 700` it")
    return folder


def _nearest(path: Path) -> Path:
    """The path, or the closest folder above it that exists."""
    path = path.expanduser().absolute()
    return next(each for each in (path, *path.parents) if each.exists())


def require_room(needs: Iterable[tuple[Path, int]], what: str) -> None:
    """Each need is a folder and a number of bytes. Those on one disk add up."""
    by_disk: Counter[int] = Counter()
    for folder, size in needs:
        existing = _nearest(folder)
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        by_disk[disk] += size
        if by_disk[disk] > free:
            raise InputError(
                f"{what} needs {by_disk[disk] / 1e9:.1f} GB on the disk of {existing}, which has {free / 1e9:.1f} GB "
                "free; --download-dir moves downloads, and HETERO_MOE_CACHE quantized copies"
            )


def file_system(path: Path) -> str:
    """The type of the file system that holds the path, or that would hold it once it is made."""
    device = _nearest(path).stat().st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0]
    return "unknown"


def cache_home() -> Path:
    """Where quantized copies, headers, and records of downloads and checksums are kept."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hetero-moe"
    return Path(os.environ.get("HETERO_MOE_CACHE") or usual).expanduser()


def cache_is_writable() -> bool:
    """A service may be given a cache that was filled beforehand, and that it can only read."""
    return os.access(_nearest(cache_home()), os.W_OK)


def name_for(*values: object) -> str:
    """A file's name that stands for these paths, or values of JSON."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, default=os.fspath).encode())


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """None if it is absent, damaged or of another version. Records are only caches."""
    try:
        return kind.model_validate(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def write_record(path: Path, record: BaseModel) -> None:
    """For a record in `cache_home`. A cache that can only be read is left as it is."""
    if read_record(path, type(record)) != record and cache_is_writable():
        write_atomically(path, json.dumps(record.model_dump(), default=os.fspath).encode())


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old content or the new, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    try:
        unfinished.write_bytes(data)
        sync(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until the disk has the file, or the folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, on_waiting: str | None = None) -> Iterator[None]:
    """One process or thread at a time. `on_waiting` is logged if another has the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if on_waiting:
                log.info("%s", on_waiting)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
