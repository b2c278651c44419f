"""From what the user typed to a checkpoint: paths told apart by their content, and hub ids."""

import re
from pathlib import Path

from hetero_moe.errors import InputError
from hetero_moe.weights.checkpoint import Checkpoint
from hetero_moe.weights.gguf_model import open_gguf
from hetero_moe.weights.hf_model import open_hf
from hetero_moe.weights.merged import MANIFEST, open_merged
from hetero_moe.weights.output import JOURNAL


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads and checks headers only."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_file() and path.suffix not in (".safetensors", ".json"):
        return open_gguf(path)
    folder = path if path.is_dir() else path.parent
    if (folder / JOURNAL).exists():
        raise InputError(f"{folder} is unfinished; run the command that was writing it again")
    if (folder / MANIFEST).exists():
        return open_merged(folder)
    if not any(folder.glob("*.safetensors")):
        if any(folder.rglob("*.gguf")):
            return open_gguf(folder)
        if not (folder / "config.json").exists():
            raise InputError(f"{folder} holds no model: no GGUF, no .safetensors and no config.json")
    return open_hf(folder)


def locate(model: str) -> Path:
    """A path as it is; a hub id such as `owner/name` after downloading it."""
    path = Path(model).expanduser()
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and path.suffix not in (".gguf", ".safetensors")
    if path.exists() or not is_hub_id:
        return path
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.jinja", "merges.txt"]))
    except Exception as error:  # its HTTP client's errors have no common base with its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{model}: no such path, and it could not be fetched from the hub ({reason})") from None
