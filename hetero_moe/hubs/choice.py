"""Which of a repository's files make the model that was named."""

import posixpath
from collections.abc import Sequence

from hetero_moe.errors import InputError, ListedError
from hetero_moe.host.topology import Host
from hetero_moe.hubs.names import HubName
from hetero_moe.hubs.repository import HubFile
from hetero_moe.weights.model_files import (
    belongs_to_safetensors,
    gguf_models,
    gguf_shards,
    is_weights,
    mmproj_files,
    quant_of,
)

Shards = list[HubFile]


def choose(name: HubName, files: Sequence[HubFile], wants_gguf: bool = False) -> list[HubFile]:
    """A repository with both formats stands for its safetensors, unless a GGUF is asked for."""
    by_path = {file.path: file for file in files}
    if name.file in by_path:  # a file that is named in full is taken, whatever its name suggests
        return [by_path[path] for path in gguf_shards(name.file) if path in by_path]
    plain = [file for file in files if belongs_to_safetensors(file.path)]
    ggufs = [[by_path[path] for path in shards] for shards in gguf_models(by_path)]
    if name.is_bare and not wants_gguf and (any(is_weights(file.path) for file in plain) or not ggufs):
        return plain
    if not ggufs:
        raise InputError(f"{name.repository} holds no GGUF of a model")
    matches = ggufs if name.is_bare else _of_quant(name.quant, ggufs)
    if len(matches) != 1:
        problem = "names several GGUFs" if matches else "names no GGUF of that repository"
        raise ListedError(f"{name} {problem}; choose one of these:", _offers(name, ggufs))
    return matches[0]


def mmproj_for(model: HubFile, files: Sequence[HubFile]) -> list[HubFile]:
    """The vision encoder to fetch with a GGUF, if there is one in its folder or the one above. Of several, the one
    whose name is most like the model's. Their headers decide later whether the two belong together."""
    folder = posixpath.dirname(model.path)
    near = {file.path: file for file in files if posixpath.dirname(file.path) in (folder, posixpath.dirname(folder))}

    def likeness(path: str) -> int:
        names = (posixpath.basename(each).lower() for each in (path, model.path))
        return len(posixpath.commonprefix([name.replace("mmproj", "").lstrip("-_.") for name in names]).rstrip("bfq"))

    return [near[max(paths, key=likeness)]] if (paths := mmproj_files(near)) else []


def _of_quant(quant: str | None, ggufs: list[Shards]) -> list[Shards]:
    def named(wanted: str) -> list[Shards]:
        return [shards for shards in ggufs if quant_of(shards[0].path) == wanted.upper()]

    return named(quant) or named(f"UD-{quant}") if quant else []


def _offers(name: HubName, ggufs: list[Shards]) -> list[str]:
    available = Host.current().available_bytes()
    quants = [quant_of(shards[0].path) for shards in ggufs]
    offers = {}
    for quant, shards in zip(quants, ggufs, strict=True):
        is_unique = quant and quants.count(quant) == 1
        choice = (quant, None) if is_unique else (None, shards[0].path)
        offers[str(HubName(name.repository, name.is_on_modelscope, *choice))] = sum(each.size for each in shards)
    width = max(map(len, offers))
    lines = [
        f"{offer:{width}}  {size / 1e9:7.1f} GB  {'fits' if size < available else 'too large'}"
        for offer, size in sorted(offers.items(), key=lambda each: each[1])
    ]
    return [*lines, f"That is for the {available / 1e9:.1f} GB of free host memory; `plan` counts a card's too."]
