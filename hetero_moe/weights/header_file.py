"""A stand-in for a file of weights that has not been fetched. It holds only the bytes that describe the model.

The usual readers open it and see the real file's size. Reading anything else from it is an error.

Layout: `_MAGIC`, a line of JSON with the real size and each piece's offset and length, and then the pieces.
"""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hetero_moe.errors import InputError
from hetero_moe.weights.files import SourceFile

_MAGIC = b"hetero-moe header 1\n"  # with the format's version

Pieces = Mapping[int, bytes]  # by their offsets in the real file. The one at 0 is its header.


def write_header_file(path: Path, size: int, pieces: Pieces) -> None:
    layout = {"size": size, "pieces": [(offset, len(piece)) for offset, piece in pieces.items()]}
    path.write_bytes(b"".join([_MAGIC, json.dumps(layout).encode(), b"\n", *pieces.values()]))


def pin_weights(path: Path) -> SourceFile:
    """Pins a file of weights, or its stand-in."""
    source = SourceFile.pin(path)
    with source.open() as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return source
        try:
            layout = json.loads(file.readline())
            pieces = {offset: file.read(length) for offset, length in layout["pieces"]}
            return HeaderFile(path, source.stamp._replace(size=layout["size"]), {0: b"", **pieces})
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged; `hetero-moe cache --remove headers` has it fetched again") from None


@dataclass(frozen=True)
class HeaderFile(SourceFile):
    pieces: Pieces = field(compare=False, repr=False)

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        yield _PieceReader(self)

    @contextmanager
    def mapped(self) -> Iterator[bytes]:
        yield self.pieces[0]

    def done_with(self, file: io.BufferedIOBase, offset: int, size: int) -> None:
        """Nothing of it is in the page cache."""

    def confirm(self) -> None:
        """It was read whole when it was pinned."""

    def fingerprint(self) -> list[int | str]:
        return ["header", self.stamp.size]


class _PieceReader(io.BufferedIOBase):
    def __init__(self, file: HeaderFile) -> None:
        self._file = file
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert whence == io.SEEK_SET
        self._position = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._file.stamp.size if size is None or size < 0 else start + size
        for offset, piece in self._file.pieces.items():
            if offset <= start and stop <= offset + len(piece):
                self._position = stop
                return piece[start - offset : stop - offset]
        raise InputError(f"{self._file.path} holds only a header; name the model by its hub id to get its weights")

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self.read(len(view))
        return len(view)
