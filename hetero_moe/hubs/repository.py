"""What we need of a hub, and what we accept from one."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from hetero_moe.errors import InputError

_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_GIT_HASH_DIGITS = 40


class HubFile(NamedTuple):
    path: str  # within its repository
    size: int
    git_id: str = ""
    sha256: str | None = None  # Hugging Face lists it only for large files

    @property
    def digest(self) -> str:
        """The hash of its content, which names it in a store."""
        return self.sha256 or self.git_id

    def is_at(self, path: Path) -> bool:
        """Whether that file has this content. It reads the whole file."""
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        is_by_git = len(self.digest) == _GIT_HASH_DIGITS
        start = hashlib.sha1(b"blob %d\0" % self.size) if is_by_git else hashlib.sha256()
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: start).hexdigest() == self.digest


class Commit(NamedTuple):
    id: str
    files: list[HubFile]

    def check(self) -> None:
        """The id, the paths and the hashes all become names in the cache, so none may lead out of it."""
        if not _HASH.fullmatch(self.id):
            raise InputError(f"the hub gives {self.id!r} as the commit, which is no hash")
        for file in self.files:
            if not is_inside(file.path):
                raise InputError(f"the hub lists {file.path!r}, which is outside the repository")
            if not _HASH.fullmatch(file.digest):
                raise InputError(f"the hub lists {file.digest!r} for {file.path}, which is no hash")


def is_inside(path: str) -> bool:
    """Whether the path stays below any folder that it is joined to."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


class UnreachableError(Exception):
    """The hub does not answer, or is not to be asked. What has been fetched before can still be used."""


class Repository(ABC):
    """One revision of a repository, and the place where the hub's own client keeps it."""

    token_variable: ClassVar[str]
    revision: str
    store_root: Path  # see store.py

    @abstractmethod
    def latest_commit(self) -> Commit:
        """With all of its files. Raises UnreachableError."""

    @abstractmethod
    def read(self, commit: Commit, file: HubFile, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def download(self, commit: Commit, file: HubFile, target: Path) -> None:
        """Makes `target` the file, checked against its hash. It resumes from what is in the target's folder."""

    @abstractmethod
    def client_folder(self) -> Path:
        """Where the hub's own client would look for this revision offline. It may not exist."""

    @abstractmethod
    def share(self, commit: Commit, files: Sequence[HubFile], folder: Path) -> None:
        """Lets the hub's own client find these files of the commit, which are whole in `folder`."""

    def client_copy(self, file: HubFile) -> Path | None:
        """Where the hub's own client may have the file, if that is outside our store."""
        return None


def slice_of_reply(chunks: Iterable[bytes], is_partial: bool, start: int, stop: int) -> bytes:
    """Some mirrors ignore a range and send the whole file. We then read only as far as is needed."""
    to_skip = 0 if is_partial else start
    data = bytearray()
    for chunk in chunks:
        data += chunk[to_skip:]
        to_skip = max(0, to_skip - len(chunk))
        if len(data) >= stop - start:
            return bytes(data[: stop - start])
    raise OSError(f"the hub sent {len(data)} of {stop - start} bytes")
