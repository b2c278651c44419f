"""Fetching a model by its hub id."""

import re
from pathlib import Path

from hetero_moe.errors import InputError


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
