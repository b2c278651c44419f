"""Folders for what outlives the process, inside ones that other users may share."""

import os
import shutil
import stat
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hetero_moe.errors import InputError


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
    """Where quantized copies and the checksums of files are kept."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hetero-moe"
    return Path(os.environ.get("HETERO_MOE_CACHE") or usual).expanduser()
