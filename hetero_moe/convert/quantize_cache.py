"""The quantized copies that `serve` keeps of float checkpoints.

A copy is named by the checksums of its source's weights and by the recipe. The config and the tokenizer are always read
from the source, so editing those makes no new copy. For each model that has been served, a small file names the copy
that it used last; a copy that no such file names any more is removed.
"""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import xxhash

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

_USE_VERSION = 1
_READERS = 8


def quantized_copy(
    source: Checkpoint,
    origin: str,
    threads: int | None,
    also: Progress | None = None,
    expert_type: MadeType | None = None,
) -> Path:
    """The merged folder of these weights, made if need be. `origin` is the model's hub id or its absolute path."""
    key, origin = _key(source, expert_type), f"{origin}-{expert_type}" if expert_type else origin
    _note_use(origin, key)
    if not _is_finished(folder := _folder(key, origin)):
        with _locked(key):  # a launcher's ranks all come here at once
            if not _is_finished(folder := _folder(key, origin)):
                log.info("quantizing %s once, into %s", origin, folder)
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


def _note_use(origin: str, key: str) -> None:
    """Records that the model now uses this copy, and removes the one that it used before, if no other model does."""
    uses = cache_home() / ".uses"
    own = uses / xxhash.xxh3_128_hexdigest(os.fsencode(origin))
    before = _used_key(own)
    if before == key or (cache_home().exists() and not os.access(cache_home(), os.W_OK)):
        return
    uses.mkdir(parents=True, exist_ok=True)
    own.write_text(json.dumps({"version": _USE_VERSION, "origin": origin, "key": key}))
    if before and before not in map(_used_key, uses.iterdir()):
        with _locked(before):
            for folder in _copies(before):
                log.info("removing %s, since %s no longer has those weights", folder, origin)
                shutil.rmtree(folder)


def _used_key(path: Path) -> str | None:
    try:
        key = json.loads(path.read_bytes())["key"]
    except (FileNotFoundError, ValueError):  # absent, or being written
        return None
    return key if key.isalnum() else None
