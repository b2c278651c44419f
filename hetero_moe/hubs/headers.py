"""A hub's GGUF as files with only their headers. They have the real sizes, and holes where the weights would be, so the
usual readers can say what the model is."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

import xxhash

from hetero_moe.host.folders import cache_home
from hetero_moe.hubs.repository import HubFile, Repository
from hetero_moe.weights.formats.gguf_file import describing_ranges

HEADERS = ".headers"
_LAYOUT_VERSION = 1
_FIRST_BYTES = 1 << 16


class _RemoteBytes:
    """A file's start, fetched in doubling pieces as a reader gets further."""

    def __init__(self, repository: Repository, file: HubFile) -> None:
        self._repository, self._file, self._data = repository, file, b""

    def __len__(self) -> int:
        return self._file.size

    def __getitem__(self, span: slice) -> bytes:
        if span.stop > len(self._data):
            stop = min(len(self), max(span.stop, 2 * len(self._data), _FIRST_BYTES))
            self._data += self._repository.read(self._file, len(self._data), stop)
        return self._data[span]


def headers_only(repository: Repository, shards: Sequence[HubFile]) -> Path:
    """Returns the first shard."""
    key = xxhash.xxh3_128_hexdigest(json.dumps([_LAYOUT_VERSION, str(repository.folder), shards]).encode())
    folder = cache_home() / HEADERS / key
    folder.mkdir(parents=True, exist_ok=True)
    for shard in shards:
        if not (path := folder / Path(shard.path).name).exists():
            _write(repository, shard, path)
    return folder / Path(shards[0].path).name


def _write(repository: Repository, shard: HubFile, path: Path) -> None:
    remote = _RemoteBytes(repository, shard)
    header, *others = describing_ranges(Path(shard.path), remote)
    pieces = {0: remote[: header.stop]} | {each.start: repository.read(shard, each.start, each.stop) for each in others}
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.truncate(shard.size)
        for offset, piece in pieces.items():
            file.seek(offset)
            file.write(piece)
    Path(file.name).rename(path)
