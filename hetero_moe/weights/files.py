"""A model's files, pinned to what they were when first seen, so that one replaced in mid-read is an error."""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader, FileIO
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import xxhash

from hetero_moe.errors import InputError
from hetero_moe.weights.model_files import ROTATION

TOKENIZERS = ("tokenizer.json", "tiktoken.model")
# What a written folder takes over from its source, besides the config.
TEXT_FILES = (
    *TOKENIZERS, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json",
    "preprocessor_config.json", "processor_config.json",
)  # fmt: skip
# What an exporter leaves beside the shards to say how they are to be read.
_EXPORT_FILES = ("quant_model_description*.json", ROTATION)

_BUFFER_BYTES = 512  # small, so that reading a part of each row fetches little else
_LEAST_DROPPED_BYTES = 256 << 10
_SAMPLES = 4
_SAMPLE_BYTES = 4096


class Sliceable(Protocol):
    """A file's bytes, wherever they are."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


class Stamp(NamedTuple):
    """What the file system says of a file. Programs can set the time of modification, but not that of change."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    stamp: Stamp

    @classmethod
    def pin(cls, path: Path) -> "SourceFile":
        return SourceFile(path, Stamp.of(path.stat()))

    @contextmanager
    def open(self) -> Iterator[BufferedIOBase]:
        """Raises at the end of the block if what was read may not be the pinned file's."""
        with BufferedReader(FileIO(self.path), _BUFFER_BYTES) as file:
            yield file
            self._compare(os.fstat(file.fileno()))

    @contextmanager
    def mapped(self) -> Iterator[Sliceable]:
        """For walking a header of many small items."""
        with self.open() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data

    def open_rows(self) -> AbstractContextManager[BufferedIOBase]:
        """Like `open`, for reading tensors rather than the header."""
        return self.open()

    def done_with(self, file: BufferedIOBase, offset: int, size: int) -> None:
        """A large read is seldom repeated. Left in the page cache, a whole model would crowd out our huge pages."""
        if size >= _LEAST_DROPPED_BYTES:
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    @property
    def is_checked(self) -> bool:
        """Whether `confirm` would not have to read all of the file."""
        return True

    def will_be_read(self) -> None:
        """Makes `confirm` vouch for the whole file, which a running model goes on reading."""

    def confirm(self) -> None:
        """Raises unless all that has been read of the file can be trusted."""
        self._compare(self.path.stat())

    def fingerprint(self) -> list[int | str]:
        """Differs for other contents, and costs almost no reading. The samples are for file systems with fixed
        times, such as read-only images."""
        return [self.stamp.size, self.stamp.modified_ns, self.stamp.changed_ns, self.sampled_hash()]

    def sampled_hash(self) -> str:
        """Of a few kilobytes from all over the file."""
        samples = xxhash.xxh3_64()
        with self.open() as file:
            for number in range(1, _SAMPLES + 1):
                file.seek(max(0, self.stamp.size * number // _SAMPLES - _SAMPLE_BYTES))
                samples.update(file.read(_SAMPLE_BYTES))
        return samples.hexdigest()

    def _compare(self, status: os.stat_result) -> None:
        if Stamp.of(status) != self.stamp:
            raise InputError(f"{self.path} has changed while the model was being read; try again when it is at rest")


@dataclass(frozen=True)
class SideFiles:
    """The small files of a model's folder. A GGUF has none."""

    config: SourceFile | None = None
    text: tuple[SourceFile, ...] = ()
    export: tuple[SourceFile, ...] = ()

    @classmethod
    def pin(cls, folder: Path) -> "SideFiles":
        def pinned(paths: Iterable[Path]) -> tuple[SourceFile, ...]:
            return tuple(SourceFile.pin(path) for path in paths if path.is_file())

        config = pinned([folder / "config.json"])
        text = pinned(folder / name for name in TEXT_FILES)
        export = pinned(path for pattern in _EXPORT_FILES for path in sorted(folder.glob(pattern)))
        return cls(config[0] if config else None, text, export)

    def __iter__(self) -> Iterator[SourceFile]:
        if self.config:
            yield self.config
        yield from self.text
        yield from self.export


def find_tokenizer(folder: Path) -> Path:
    for name in TOKENIZERS:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"{folder}/tokenizer.json is missing; copy it there from the original model")


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
