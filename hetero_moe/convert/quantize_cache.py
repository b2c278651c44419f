"""The quantized copies that `serve` keeps of float checkpoints.

A copy is named by the checksums of its source's weights and by the recipe. The config and the tokenizer are always read
from the source, so editing those makes no new copy. For each model that has been served, a small file names the copy
that it used last; a copy that no such file names any more is removed.
"""

import fcntl
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash
from pydantic import BaseModel, Field

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.manifest import JOURNAL, MANIFEST
from hetero_moe.convert.quantize import RECIPE, quantize_merged
from hetero_moe.convert.writer import Destination
from hetero_moe.host.folders import cache_home
from hetero_moe.host.threads import start_kernels
from hetero_moe.options import MadeType
from hetero_moe.progress import Progress, byte_counter, progress
from hetero_moe.weights.checksums import known_checksum

log = logging.getLogger(__name__)

_READERS = 8


class Origin(NamedTuple):
    name: str  # a hub id or an absolute path
    version: str | None = None  # of a hub's files

    def label(self, expert_type: MadeType | None) -> str:
        return f"{self.name}-{expert_type}" if expert_type else self.name


def last_copy(origin: Origin, expert_type: MadeType | None) -> Path | None:
    """The copy that the model used last, unless its hub is known to have other files now."""
    use = _read_use(_use_file(label := origin.label(expert_type)))
    if not use or origin.version not in (None, use.hub_version):
        return None
    return folder if _is_finished(folder := _folder(use.key, label)) else None


def copies_and_origins() -> dict[Path, list[str]]:
    uses = [use for path in sorted(cache_home().glob(".uses/*")) if (use := _read_use(path))]
    folders = (each for each in sorted(cache_home().glob("[!.]*")) if re.search("-[0-9a-f]{16}$", each.name))
    ours = (each for each in folders if (each / MANIFEST).exists() or (each / JOURNAL).exists())
    return {folder: [use.origin for use in uses if folder.name.endswith(use.key)] for folder in ours}


def quantized_copy(
    source: Checkpoint,
    origin: Origin,
    threads: int | None,
    also: Progress | None = None,
    expert_type: MadeType | None = None,
) -> Path:
    """The merged folder of these weights, made if need be."""
    key, label = _key(source, expert_type), origin.label(expert_type)
    _note_use(_Use(origin=label, key=key, hub_version=origin.version))
    if not _is_finished(folder := _folder(key, label)):
        with _locked(key):  # a launcher's ranks all come here at once
            if not _is_finished(folder := _folder(key, label)):
                log.info("quantizing %s once, into %s", label, folder)
                with progress("quantizing", also) as report:
                    quantize_merged(
                        source, start_kernels(threads), Destination(folder, report, overwrite=True), expert_type
                    )
                return folder
    log.info("using the quantized copy in %s", folder)
    return folder


def _key(source: Checkpoint, expert_type: MadeType | None) -> str:
    with progress("reading the weights for their checksums") as report, ThreadPoolExecutor(_READERS) as pool:
        count = byte_counter(report, sum(file.stamp.size for file in source.files))
        try:
            checksums = sorted(pool.map(lambda file: known_checksum(file, on_read=count), source.files))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C need not wait for the rest
    # The config matters only through the weights that it asks for.
    layout = [(name, weight.param.shape) for name, weight in source.weights.items()]
    layout += [("tower", ())] if source.tower else []
    return xxhash.xxh3_64_hexdigest(json.dumps([RECIPE, expert_type, checksums, layout]).encode())


def _copies(key: str) -> list[Path]:
    return sorted(cache_home().glob(f"*-{key}"))


def _folder(key: str, origin: str) -> Path:
    """The model's name in it is only for people: the same weights under another name share the folder."""
    return next(iter(_copies(key)), cache_home() / f"{Path(origin).name}-{key}")


def _is_finished(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and not (folder / JOURNAL).exists()


@contextmanager
def _locked(key: str) -> Iterator[None]:
    path = cache_home() / ".locks" / key
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("waiting for another process, which is quantizing the same weights")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class _Use(BaseModel):
    version: Literal[1] = 1
    origin: str
    key: str = Field(pattern=r"^[0-9a-zA-Z]+$")
    hub_version: str | None = None


def _use_file(origin: str) -> Path:
    return cache_home() / ".uses" / xxhash.xxh3_128_hexdigest(os.fsencode(origin))


def _note_use(use: _Use) -> None:
    """Records that the model now uses this copy, and removes the one that it used before, if no other model does."""
    before = _read_use(own := _use_file(use.origin))
    is_known = before and before.key == use.key and use.hub_version in (None, before.hub_version)
    if is_known or (cache_home().exists() and not os.access(cache_home(), os.W_OK)):
        return
    own.parent.mkdir(parents=True, exist_ok=True)
    own.write_text(json.dumps(use.model_dump()))
    if before and before.key not in [each.key for each in map(_read_use, own.parent.iterdir()) if each]:
        with _locked(before.key):
            for folder in _copies(before.key):
                log.info("removing %s, since %s no longer has those weights", folder, use.origin)
                shutil.rmtree(folder)


def _read_use(path: Path) -> _Use | None:
    try:
        return _Use.model_validate(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):  # absent, or being written
        return None
