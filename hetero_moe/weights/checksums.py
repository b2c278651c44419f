"""Checksums of whole files, remembered so that an unchanged file is read for its checksum only once."""

import fcntl
import json
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import xxhash

from hetero_moe.errors import plain_message
from hetero_moe.host.folders import cache_home
from hetero_moe.weights.files import SourceFile

log = logging.getLogger(__name__)

_RECORD_VERSION = 1
_PIECE_BYTES = 1 << 20  # it stays in the CPU's cache between the read and the hash

OnRead = Callable[[int], None]  # told the size of each piece


def read_checksum(file: SourceFile, on_read: OnRead | None = None) -> str:
    """The XXH3-128 of the file."""
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_PIECE_BYTES))
    with file.open() as stream:
        while size := stream.readinto(buffer):
            digest.update(buffer[:size])
            if on_read:
                on_read(size)
    return digest.hexdigest()


def known_checksum(file: SourceFile, *, since_boot: bool = False, on_read: OnRead | None = None) -> str:
    """Reads the file only if it has changed since the last time; or with `since_boot`, if the host has restarted.

    Each file has a record in the cache. The record is also a lock, so that of several ranks only one does the reading.
    """
    path, heading = _record_of(file, since_boot)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        record = path.open("a+b", buffering=0)
    except OSError as error:
        _warn_once(error.strerror)
        return read_checksum(file, on_read)
    with record:
        fcntl.flock(record, fcntl.LOCK_EX)
        if known := _recorded(path, heading):
            return known
        checksum = read_checksum(file, on_read)
        try:
            record.truncate(0)
            record.write(heading + checksum.encode() + b"\n")
        except OSError as error:
            _warn_once(plain_message(error))
        return checksum


def is_checksum_known(file: SourceFile, *, since_boot: bool) -> bool:
    """Whether `known_checksum` would answer without reading the file."""
    path, heading = _record_of(file, since_boot)
    return os.access(path, os.R_OK) and bool(_recorded(path, heading))


def _record_of(file: SourceFile, since_boot: bool) -> tuple[Path, bytes]:
    """The record's path, and the line that it starts with if it still holds."""
    state = {
        "version": _RECORD_VERSION,
        "inode": file.stamp.inode,
        "fingerprint": file.fingerprint(),
        "boot": _boot_id() if since_boot else None,
    }
    name = xxhash.xxh3_128_hexdigest(os.fsencode(file.path.resolve()))
    return cache_home() / ".checksums" / name, json.dumps(state).encode() + b"\n"


def _recorded(path: Path, heading: bytes) -> str:
    known = path.read_bytes()
    is_whole = known.startswith(heading) and known.endswith(b"\n")
    return known.removeprefix(heading).decode(errors="replace").strip() if is_whole else ""


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@cache
def _warn_once(reason: str) -> None:
    log.warning("checksums cannot be kept in %s (%s), so each start reads the files for them", cache_home(), reason)
