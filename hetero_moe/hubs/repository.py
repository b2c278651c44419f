"""What we need of a hub."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple


class HubFile(NamedTuple):
    path: str  # within its repository
    size: int
    id: str = ""  # it changes with the content
    sha256: str | None = None


class UnreachableError(Exception):
    """The hub does not answer, or is not to be asked. What has been fetched before can still be used."""


class Repository(ABC):
    """One revision of a repository. Its files go where the hub's own client keeps them, to be shared."""

    @property
    @abstractmethod
    def folder(self) -> Path:
        """Call `listing` first: it may find that the revision has moved on."""

    @abstractmethod
    def listing(self) -> list[HubFile]:
        """Raises UnreachableError."""

    @abstractmethod
    def read(self, file: HubFile, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def download(self, file: HubFile) -> None:
        """Goes on from where an earlier try stopped. It does nothing if the file is here."""

    @abstractmethod
    def partial_path(self, file: HubFile) -> Path:
        """Where it is until it is whole."""

    def lacking_bytes(self, file: HubFile) -> int:
        path, partial = self.folder / file.path, self.partial_path(file)
        if path.is_file() and path.stat().st_size == file.size:
            return 0
        return max(1, file.size - (partial.stat().st_size if partial.is_file() else 0))

    @property
    def has_offline_copy(self) -> bool:
        """Whether some commit of this revision can be found offline. It always can where commits share one folder."""
        return True

    def keep_for_offline_use(self) -> None:  # noqa: B027
        """Makes the current commit's `folder` the one that is found without the hub."""
