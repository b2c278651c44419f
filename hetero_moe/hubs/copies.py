"""The quantized copies that `serve` keeps of float checkpoints.

A copy holds weights only, and is named by the checksums of its source's weights and by the recipe. The config and the
tokenizer always come from the source or its outline, so editing those makes no new copy. For each model that has been
served, a small file names the copy that it used last; a copy that no such file names any more is removed.
"""

import json
import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash
from pydantic import BaseModel, Field

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.manifest import JOURNAL, MANIFEST
from hetero_moe.convert.quantize import RECIPE, quantize_merged
from hetero_moe.convert.writer import Destination
from hetero_moe.host.folders import cache_home, locked, name_for, read_record, write_record
from hetero_moe.host.threads import start_kernels
from hetero_moe.options import MadeType
from hetero_moe.progress import Progress, byte_counter, progress
from hetero_moe.weights.checksums import known_checksum

log = logging.getLogger(__name__)

_READERS = 8
_RECIPE_OF_VERSION_1 = "quantize 3"


class Origin(NamedTuple):
    name: str  # a hub id or an absolute path
    # The rest are for a hub's model. By the hub's hashes, its copy is found even when its weights are not here.
    weights_hash: str | None = None
    files_hash: str | None = None  # of all its files, by which records of version 1 know it
    outline: Path | None = None


class _Use(BaseModel):
    version: Literal[1, 2] = 2
    origin: str
    key: str = Field(pattern=r"^[0-9a-zA-Z]+$")
    hub_key: str | None = None  # as `key`, but from the hub's hashes
    outline: Path | None = None
    hub_version: str | None = None  # only in version 1: `Origin.files_hash`


@dataclass(frozen=True)
class QuantizedCopy:
    source: Checkpoint  # an outline will do for `find`
    origin: Origin
    expert_type: MadeType | None

    def find(self) -> Path | None:
        """By the hub's hashes, without reading any weights. Any repository with these weights may have made it."""
        if not self._hub_key:
            return None
        keys = [use.key for use in _uses() if use.hub_key == self._hub_key or self._is_named_by_version_1(use)]
        return next(filter(None, map(self._take, keys)), None)

    def find_by_checksums(self) -> Path | None:
        return self._take(self._key)

    def make(self, threads: int | None, also: Progress | None = None) -> Path:
        with _locked(self._key):  # a launcher's ranks all come here at once
            folder = _folder(self._key) or cache_home() / f"{Path(self._label).name}-{self._key}"
            if not _is_finished(folder):
                log.info("quantizing %s once, into %s", self._label, folder)
                with progress("quantizing", also) as report:
                    destination = Destination(folder, report, overwrite=True, weights_only=True)
                    quantize_merged(self.source, start_kernels(threads), destination, self.expert_type)
        self._note_use(self._key)
        return folder

    @property
    def _label(self) -> str:
        return f"{self.origin.name}-{self.expert_type}" if self.expert_type else self.origin.name

    @cached_property
    def _layout(self) -> list[tuple[str, tuple[int, ...]]]:
        """The config matters only through the weights that it asks for."""
        layout = [(name, weight.param.shape) for name, weight in self.source.weights.items()]
        return [*layout, ("tower", ())] if self.source.vision else layout

    @cached_property
    def _key(self) -> str:
        files = self.source.files
        with progress("reading the weights for their checksums") as report, ThreadPoolExecutor(_READERS) as pool:
            count = byte_counter(report, sum(file.stamp.size for file in files))
            try:
                checksums = sorted(pool.map(lambda file: known_checksum(file, on_read=count), files))
            finally:
                pool.shutdown(cancel_futures=True)  # so that Ctrl-C need not wait for the rest
        return xxhash.xxh3_64_hexdigest(json.dumps([RECIPE, self.expert_type, checksums, self._layout]).encode())

    @cached_property
    def _hub_key(self) -> str | None:
        return self.origin.weights_hash and name_for(RECIPE, self.expert_type, self.origin.weights_hash, self._layout)

    def _is_named_by_version_1(self, use: _Use) -> bool:
        is_of_these_files = use.origin == self._label and use.hub_version == self.origin.files_hash
        return use.version == 1 and is_of_these_files and RECIPE == _RECIPE_OF_VERSION_1

    def _take(self, key: str) -> Path | None:
        if not (folder := _folder(key)) or not _is_finished(folder):
            return None
        log.info("using the quantized copy in %s", folder)
        self._note_use(key)
        return folder

    def _note_use(self, key: str) -> None:
        """Records that the model now uses this copy. Only then is the one that it used before removed, and only if no
        other model uses that."""
        record = cache_home() / ".uses" / xxhash.xxh3_128_hexdigest(os.fsencode(self._label))
        before = read_record(record, _Use)
        if before and before.key == key and not self._hub_key:  # offline, the record may know more than we do
            return
        write_record(record, _Use(origin=self._label, key=key, hub_key=self._hub_key, outline=self.origin.outline))
        if before and all(use.key != before.key for use in _uses()):
            with _locked(before.key):
                if folder := _folder(before.key):
                    log.info("removing %s, since %s no longer has those weights", folder, self._label)
                    shutil.rmtree(folder)


def copies_and_origins() -> dict[Path, list[str]]:
    folders = (each for each in sorted(cache_home().glob("[!.]*")) if re.search("-[0-9a-f]{16}$", each.name))
    ours = (each for each in folders if (each / MANIFEST).exists() or (each / JOURNAL).exists())
    uses = _uses()
    return {folder: [use.origin for use in uses if folder.name.endswith(use.key)] for folder in ours}


def outlines_in_use() -> set[Path]:
    """Those from which a copy is served."""
    return {use.outline for use in _uses() if use.outline and use.outline.exists() and _folder(use.key)}


def unverified_copy(name: str) -> Path | None:
    """The model's copy, if it is from a release that kept no outline. It then has a config and a tokenizer of its own,
    but those may be out of date, or another repository's."""
    folders = [_folder(use.key) for use in _uses() if use.origin == name]
    return next((folder for folder in folders if folder and (folder / "config.json").exists()), None)


def _uses() -> list[_Use]:
    return [use for path in sorted(cache_home().glob(".uses/*")) if (use := read_record(path, _Use))]


def _folder(key: str) -> Path | None:
    """The model's name in it is only for people: the same weights under another name share the folder."""
    return min(cache_home().glob(f"*-{key}"), default=None)


def _is_finished(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and not (folder / JOURNAL).exists()


def _locked(key: str) -> AbstractContextManager[None]:
    return locked(cache_home() / ".locks" / key, "waiting for another process, which is quantizing the same weights")
