"""A commit's outline: a folder with its small files, and a header file in place of each file of weights.

The usual readers open it as they would the model. So `plan` has true sizes, and whatever they refuse is refused before
the download. It outlives the download too, and then gives a quantized copy its config and tokenizer.
"""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from hetero_moe.host.folders import cache_home, locked, name_for, sync
from hetero_moe.hubs.repository import HubFile
from hetero_moe.weights.formats import gguf_file, safetensors_file
from hetero_moe.weights.header_file import write_header_file

HEADERS = ".headers"
_LAYOUT_VERSION = 2
_FIRST_BYTES = 1 << 14

ReadRange = Callable[[int, int], bytes]  # from a start and a stop


def outline_folder(files: Sequence[HubFile]) -> Path:
    """It is named by its content, so commits that differ only in other files share it."""
    return cache_home() / HEADERS / name_for(_LAYOUT_VERSION, sorted((file.path, file.digest) for file in files))


def build_outline(files: Sequence[HubFile], fill: Callable[[Path], None]) -> None:
    """`fill` writes the files into a folder, which has what an earlier try wrote. It then appears whole."""
    folder = outline_folder(files)
    with locked(cache_home() / ".locks" / folder.name):
        if folder.exists():
            return
        unfinished = folder.with_suffix(".partial")
        unfinished.mkdir(parents=True, exist_ok=True)
        fill(unfinished)
        unfinished.rename(folder)


def add_to_outline(unfinished: Path, file: HubFile, write: Callable[[Path], None]) -> None:
    """`write` puts the file, or its header file, at a path in a folder of its own."""
    target = unfinished / file.path
    if target.exists():
        return
    work = unfinished / f".{name_for(file.path)}"
    for folder in (work, target.parent):
        folder.mkdir(parents=True, exist_ok=True)
    write(written := work / "file")
    sync(written)
    written.rename(target)
    shutil.rmtree(work)


def write_header(file: HubFile, read: ReadRange, target: Path) -> None:
    """It reads only the bytes that describe the model."""
    start = _FileStart(file.size, read)
    reader = gguf_file if file.path.endswith(".gguf") else safetensors_file
    header, *others = reader.describing_ranges(Path(file.path), start)
    pieces = {span.start: read(span.start, span.stop) for span in others if span and span.stop <= file.size}
    write_header_file(target, file.size, {0: start[: header.stop], **pieces})


class _FileStart:
    """A file's first bytes, read in doubling pieces as a reader gets further."""

    def __init__(self, size: int, read: ReadRange) -> None:
        self._size = size
        self._read = read
        self._data = b""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        if min(span.stop, self._size) > len(self._data):
            stop = min(self._size, max(span.stop, 2 * len(self._data), _FIRST_BYTES))
            self._data += self._read(len(self._data), stop)
        return self._data[span]
