"""The files that we have put into the hubs' caches. Other programs fill those too, so we remove only these."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from hetero_moe.errors import read_json_object
from hetero_moe.host.folders import cache_home

_VERSION = 1


class Download(NamedTuple):
    name: str
    files: list[Path]
    record: Path


def note_download(name: str, files: Iterable[Path]) -> None:
    """Each call has a record of its own, so that no two processes write one file."""
    text = json.dumps({"version": _VERSION, "name": name, "files": sorted(str(each.absolute()) for each in files)})
    record = cache_home() / ".downloads" / f"{xxhash.xxh3_128_hexdigest(text.encode())}.json"
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(text)


def downloads() -> Iterator[Download]:
    for record in sorted(cache_home().glob(".downloads/*.json")):
        if record.stat().st_size and (entry := read_json_object(record)).get("version") == _VERSION:
            yield Download(entry["name"], [Path(each) for each in entry["files"]], record)
