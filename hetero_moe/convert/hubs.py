"""Fetching a model by its hub id."""

import re
from pathlib import Path

from hetero_moe.errors import InputError
from hetero_moe.weights.files import TEXT_FILES


def is_hub_id(model: str) -> bool:
    path = Path(model).expanduser()
    is_file_name = path.suffix in (".gguf", ".safetensors", ".json")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", model)) and not is_file_name and not path.exists()


def locate_config(model: str, with_tokenizer: bool = True) -> Path:
    """A path as it is; for a hub id its config.json, and no weights are fetched."""
    path = locate(model, ["config.json", *(TEXT_FILES if with_tokenizer else ())])
    return path / "config.json" if is_hub_id(model) else path


def locate(model: str, only: list[str] | None = None) -> Path:
    """A path as it is; a hub id such as `owner/name` after downloading it, or `only` those files of it."""
    if not is_hub_id(model):
        return Path(model).expanduser()
    from huggingface_hub import snapshot_download  # slow to import

    wanted = only or ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tiktoken.model"]
    try:
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["consolidated*", "original/*"]))
    except Exception as error:  # its HTTP client's errors have no common base with its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{model}: no such path, and it could not be fetched from the hub ({reason})") from None
