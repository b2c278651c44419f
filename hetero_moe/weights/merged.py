"""The merged format, which docs/merged-format.md describes: writing it and opening it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from hetero_moe import __version__
from hetero_moe.errors import InputError, first_problem, read_json_object
from hetero_moe.weights import safetensors_file
from hetero_moe.weights.checkpoint import Checkpoint, Inventory, Kind
from hetero_moe.weights.config import parse_config
from hetero_moe.weights.layout import modules
from hetero_moe.weights.output import FileRecord, Progress, writing
from hetero_moe.weights.tensor import BLOCKS, DTYPES, Tensor
from hetero_moe.weights.weight import Weight

MANIFEST = "hetero_moe.json"
FORMAT_VERSION = 1


class Manifest(BaseModel):
    format: Literal["hetero-moe-merged"] = "hetero-moe-merged"
    format_version: int
    written_by: str
    block_types: dict[str, str]  # for the tensors that safetensors knows only as bytes
    files: dict[str, FileRecord]


def write_merged(
    folder: Path, weights: Iterable[Weight], sources: list[Checkpoint], recipe: Any, progress: Progress
) -> None:
    """One shard a layer, after one for the rest. The config and tokenizer come from the first of `sources`."""
    if not (sources[0].path / "tokenizer.json").is_file():
        raise InputError(f"{sources[0].path}/tokenizer.json is missing; copy it there from the original model")
    shards: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
    for weight in weights:
        shards[weight.module.layer] |= {f"{weight.module.name}.{key}": each for key, each in weight.tensors.items()}
    job = [FORMAT_VERSION, recipe, [source.fingerprint() for source in sources]]
    with writing(folder, job, [source.path for source in sources]) as output:
        output.write_model("model", list(shards.values()), sources[0].path, progress)
        types = {
            name: each.type for shard in shards.values() for name, each in shard.items() if each.type not in DTYPES
        }
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            written_by=f"hetero-moe {__version__}",
            block_types=types,
            files=output.records,
        )
        output.write_json(MANIFEST, manifest.model_dump())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    raw = read_json_object(path)
    if (version := raw.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {version!r} is not one that hetero-moe {__version__} reads; upgrade it"
        )
    try:
        manifest = Manifest.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}") from None
    if any("/" in name for name in manifest.files):
        raise InputError(f"{path}: it lists a file outside its folder")
    return manifest


def open_merged(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    config = parse_config(read_json_object(folder / "config.json"), folder / "config.json")
    # Only shards must keep their size: people edit the config and the chat template on purpose.
    files = [folder / name for name in manifest.files if name.endswith(".safetensors")]
    for file in files:
        if (size := file.stat().st_size) != (expected := manifest.files[file.name].bytes):
            raise InputError(f"{file} has {size} bytes, but was written with {expected}; copy or merge it again")
    tensors = safetensors_file.read_files(files)
    for name in tensors.keys() & manifest.block_types.keys():
        tensors[name] = _as_blocks(tensors[name], manifest.block_types[name])
    inventory = Inventory(folder, tensors)
    weights = inventory.assemble(modules(config), lambda module: inventory.take(module.name))
    return Checkpoint(Kind.MERGED, folder, files, config, weights)


def _as_blocks(stored: Tensor, type: str) -> Tensor:
    if type not in BLOCKS or stored.type != "U8" or stored.cols % BLOCKS[type][1]:
        raise InputError(f"{stored.origin} does not hold the {type} blocks that {MANIFEST} says it does")
    weights, size = BLOCKS[type]
    return replace(stored, type=type, shape=(*stored.shape[:-1], stored.cols // size * weights))
