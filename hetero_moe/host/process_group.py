"""The processes of a process group: an engine, its other ranks, and the compilers that they run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Fields of /proc/PID/stat, counted from the one after the command's name.
_STATE = 0
_GROUP = 2
_CPU_TICKS = slice(11, 15)  # in user and in kernel mode, of the process and then of its ended children


def _members(group: int) -> Iterator[list[bytes]]:
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # it has just ended
            fields = path.read_bytes().rpartition(b")")[2].split()
            if int(fields[_GROUP]) == group:
                yield fields


def is_running(group: int) -> bool:
    """A zombie does not count: it holds no memory, and in a container nobody may ever reap it."""
    return any(fields[_STATE] != b"Z" for fields in _members(group))


def cpu_seconds(group: int) -> float:
    ticks = sum(int(count) for fields in _members(group) for count in fields[_CPU_TICKS])
    return ticks / os.sysconf("SC_CLK_TCK")
