"""The manifest of a folder that we wrote: which files are ours, and their checksums."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import xxhash
from pydantic import BaseModel, NonNegativeInt, ValidationError

from hetero_moe import __version__
from hetero_moe.errors import InputError, first_problem, read_json_object

FORMAT_VERSION = 1
MANIFEST = "hetero_moe.json"
JOURNAL = "UNFINISHED"  # it is there for as long as the folder is being written; see convert/journal.py
Format = Literal["hetero-moe-merged", "hetero-moe-w8a8"]
MANIFEST_NAMES: dict[Format, str] = {"hetero-moe-merged": MANIFEST, "hetero-moe-w8a8": "hetero_moe_w8a8.json"}
_OWN_CHECKSUM = "manifest_xxh3_128"


class FileRecord(BaseModel, frozen=True):
    bytes: NonNegativeInt
    xxh3_128: str


class Manifest(BaseModel):
    format: Format = "hetero-moe-merged"
    format_version: int = FORMAT_VERSION
    written_by: str = f"hetero-moe {__version__}"
    block_types: dict[str, str]  # for the tensors that safetensors knows only as bytes
    files: dict[str, FileRecord]

    def with_checksum(self) -> dict[str, Any]:
        values = self.model_dump()
        return {**values, _OWN_CHECKSUM: _checksum(values)}


def _checksum(values: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(path: Path) -> Manifest:
    raw = read_json_object(path)
    if (version := raw.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {version!r} is not one that hetero-moe {__version__} reads; upgrade it"
        )
    if raw.pop(_OWN_CHECKSUM, None) != _checksum(raw):
        raise InputError(f"{path} is damaged or has been edited: its own checksum does not match")
    try:
        manifest = Manifest.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}") from None
    if any("/" in name for name in manifest.files):
        raise InputError(f"{path}: it lists a file outside its folder")
    return manifest


def refuse_unfinished(folder: Path) -> None:
    if (folder / JOURNAL).exists():
        raise InputError(f"{folder} is unfinished; run the command that was writing it again")
