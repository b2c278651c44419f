"""Which of a repository's files make the model that was named."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch

from hetero_moe.errors import InputError, ListedError
from hetero_moe.host.topology import Host
from hetero_moe.hubs.names import HubName
from hetero_moe.hubs.repository import HubFile

_BESIDE_SAFETENSORS = ("*.json", "*.safetensors", "*.jinja", "merges.txt", "tiktoken.model")
_ROTATION = "optional/quarot.safetensors"  # the one file that counts outside the top folder
_NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp[-/]", re.IGNORECASE)
_SHARD = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_QUANT = re.compile(r"(?<![A-Z0-9])(UD-)?([IT]?Q\d\w*|(MX|NV)FP4\w*|B?F16|F32)(?![A-Z0-9])")


def is_weights(file: HubFile) -> bool:
    return file.path.endswith((".safetensors", ".gguf"))


def choose(name: HubName, files: Sequence[HubFile], wants_gguf: bool = False) -> list[HubFile]:
    """A repository with both formats stands for its safetensors, unless a GGUF is asked for."""
    plain = [each for each in files if _belongs_to_safetensors(each.path)]
    ggufs = _gguf_models(files)
    if not (name.quant or name.file or wants_gguf) and (any(map(is_weights, plain)) or not ggufs):
        return plain
    if not ggufs:
        raise InputError(f"{name.repository} holds no GGUF")
    matches = _matching(name, list(ggufs))
    if len(matches) != 1:
        problem = "names several GGUFs" if matches else "names no GGUF of that repository"
        raise ListedError(f"{name} {problem}; choose one of these:", _offers(name, ggufs))
    return ggufs[matches[0]]


def tower_file(files: Sequence[HubFile], model: HubFile) -> HubFile | None:
    """A GGUF's `mmproj`, from its own folder or the one above. Of several types, a 16-bit one."""
    folder = model.path.rpartition("/")[0]
    places = (folder, folder.rpartition("/")[0])
    found = [each for each in files if fnmatch(each.path, "*mmproj*.gguf") and each.path.rpartition("/")[0] in places]
    return min(found, key=lambda each: ("F16" not in each.path.upper(), each.path), default=None)


def _belongs_to_safetensors(path: str) -> bool:
    if "/" in path or path.startswith("consolidated"):  # other programs' copies of the same weights
        return path == _ROTATION
    return any(fnmatch(path, pattern) for pattern in _BESIDE_SAFETENSORS)


def _gguf_models(files: Sequence[HubFile]) -> dict[str, list[HubFile]]:
    """Each model's shards, by the path that they share."""
    models = defaultdict(list)
    for file in sorted(files):
        if file.path.endswith(".gguf") and not _NO_MODEL.search(file.path):
            models[_SHARD.sub("", file.path)].append(file)
    return models


def _quant(stem: str) -> str:
    found = [each[0] for each in _QUANT.finditer(stem.upper())]
    return found[-1] if found else ""


def _matching(name: HubName, stems: list[str]) -> list[str]:
    if name.file:
        return [stem for stem in stems if stem == _SHARD.sub("", name.file)]
    if not name.quant:
        return stems
    wanted = name.quant.upper()
    exact = [stem for stem in stems if _quant(stem) == wanted]
    return exact or [stem for stem in stems if _quant(stem) == f"UD-{wanted}"]


def _offers(name: HubName, models: dict[str, list[HubFile]]) -> list[str]:
    available, quants = Host.current().available_bytes(), [_quant(stem) for stem in models]
    offers = {}
    for quant, shards in zip(quants, models.values(), strict=True):
        is_unique = quant and quants.count(quant) == 1
        choice = (quant, None) if is_unique else (None, shards[0].path)
        offers[str(HubName(name.repository, name.is_on_modelscope, *choice))] = sum(each.size for each in shards)
    width = max(map(len, offers))
    lines = [
        f"{offer:{width}}  {size / 1e9:7.1f} GB  {'fits' if size < available else 'too large'}"
        for offer, size in sorted(offers.items(), key=lambda each: each[1])
    ]
    return [*lines, f"That is for the {available / 1e9:.1f} GB of free host memory; `plan` counts a card's too."]
