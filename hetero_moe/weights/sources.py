"""From what the user typed to a checkpoint: paths told apart by their content, and hub ids."""

import re
from dataclasses import replace
from pathlib import Path

from hetero_moe.errors import InputError
from hetero_moe.weights import safetensors_file
from hetero_moe.weights.checkpoint import Checkpoint
from hetero_moe.weights.files import SideFiles, SourceFile
from hetero_moe.weights.gguf_model import open_gguf
from hetero_moe.weights.hf_config import read_config
from hetero_moe.weights.hf_model import open_hf
from hetero_moe.weights.journal import refuse_unfinished
from hetero_moe.weights.ktransformers import open_ktransformers
from hetero_moe.weights.manifest import MANIFEST
from hetero_moe.weights.merged import open_merged


def open_checkpoint(path: Path, to_merge: bool = False) -> Checkpoint:
    """Reads and checks headers only."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_file() and path.suffix not in (".safetensors", ".json"):
        return open_gguf(path)
    folder = path if path.is_dir() else path.parent
    side_files = SideFiles.pin(folder)
    refuse_unfinished(folder)
    if (folder / MANIFEST).exists():
        return replace(open_merged(folder), side_files=side_files)
    if not any(folder.glob("*.safetensors")):
        if any(folder.rglob("*.gguf")):
            return open_gguf(folder)
        if not side_files.config:
            raise InputError(f"{folder} holds no model: no GGUF, no .safetensors and no config.json")
    return replace(_open_safetensors(folder, to_merge), side_files=side_files)


def _open_safetensors(folder: Path, to_merge: bool) -> Checkpoint:
    config = read_config(folder)
    # KTransformers numbers its shards from 0 and writes no index; one beside them was copied in with the config.
    by_ktransformers = any(folder.glob("model-00000-of-*.safetensors")) and _has_gguf_names(folder)
    paths = sorted(folder.glob("[!.]*.safetensors")) if by_ktransformers else safetensors_file.find_files(folder)
    files = [SourceFile.pin(path) for path in paths]
    if not files:
        raise InputError(f"{folder} holds no .safetensors files (pickled weights are never opened)")
    tensors = safetensors_file.read_files(files)
    if by_ktransformers:
        return open_ktransformers(folder, files, tensors, config)
    if "token_embd.weight" in tensors:
        raise InputError(f"{folder / MANIFEST} is missing; copy the whole merged folder")
    return open_hf(folder, files, tensors, config, to_merge)


def _has_gguf_names(folder: Path) -> bool:
    first = SourceFile.pin(min(folder.glob("model-00000-of-*.safetensors")))
    return "token_embd.weight" in safetensors_file.read_file(first)


def locate(model: str, only: list[str] | None = None) -> Path:
    """A path as it is; a hub id such as `owner/name` after downloading it, or `only` those files of it."""
    path = Path(model).expanduser()
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and path.suffix not in (".gguf", ".safetensors")
    if path.exists() or not is_hub_id:
        return path
    from huggingface_hub import snapshot_download  # slow to import

    wanted = only or ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tiktoken.model"]
    try:
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["consolidated*", "original/*"]))
    except Exception as error:  # its HTTP client's errors have no common base with its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{model}: no such path, and it could not be fetched from the hub ({reason})") from None
