"""A model on a hub, from its name to its files."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Semaphore, Thread

import xxhash

from hetero_moe.errors import InputError
from hetero_moe.host.folders import require_room
from hetero_moe.hubs.choice import choose, is_weights, tower_file
from hetero_moe.hubs.headers import headers_only
from hetero_moe.hubs.ledger import note_download
from hetero_moe.hubs.names import HubName, hub_name
from hetero_moe.hubs.repository import HubFile, Repository, UnreachableError
from hetero_moe.options import HubOptions
from hetero_moe.weights.files import TEXT_FILES

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8
_NO_OPTIONS = HubOptions()


class HubModel:
    def __init__(self, name: HubName, options: HubOptions, wants_gguf: bool = False, wants_tower: bool = False) -> None:
        self.name = f"{name}@{options.revision}" if options.revision else str(name)
        self._repository = _open(name, options)
        self.unreachable: str | None = None  # why, if it is
        try:
            with self._asking():
                listing = self._repository.listing()
        except UnreachableError as error:
            self.unreachable, listing = _first_line(error), _files_in(self._repository.folder)
        if outside := [each.path for each in listing if each.path.startswith("/") or ".." in each.path.split("/")]:
            raise InputError(f"{self.name}: the hub lists {outside[0]}, which is outside the repository")
        self.files = choose(name, listing, wants_gguf) if listing else []
        self.weights = [each for each in self.files if is_weights(each)]
        self.is_gguf = any(each.path.endswith(".gguf") for each in self.weights)
        if self.is_gguf and wants_tower and (tower := tower_file(listing, self.weights[0])):
            self.files = [*self.files, tower]

    @property
    def version(self) -> str | None:
        """It changes with any of the files. None if the hub cannot say."""
        return None if self.unreachable else xxhash.xxh3_64_hexdigest(json.dumps(self.files).encode())

    @property
    def nbytes(self) -> int:
        return sum(each.size for each in self.weights)

    @property
    def has_weights_here(self) -> bool:
        here = [(self._repository.folder / each.path).exists() for each in self.weights]
        return bool(here) and all(here) and not self.lacking_bytes

    @property
    def lacking_bytes(self) -> int:
        return sum(map(self._repository.lacking_bytes, self.weights))

    @property
    def folder(self) -> Path:
        return self._repository.folder

    def describe(self, with_tokenizer: bool = False) -> Path:
        """Returns its config.json, or a GGUF that has only its header. No weights are fetched."""
        self._require_files()
        if self.is_gguf and self.unreachable:
            return self.folder / self.weights[0].path
        if self.is_gguf:
            with self._asking():
                return headers_only(self._repository, self.weights)
        needed = ("config.json", "hf_quant_config.json", *(TEXT_FILES if with_tokenizer else ()))
        if not (small := [each for each in self.files if each.path in needed]):
            raise InputError(f"{self.name} holds no model: no GGUF and no config.json")
        self._download(small)
        # An older commit that is kept for offline use may have its weights here, so a bare config does not replace it.
        if not self.weights or not self._repository.has_offline_copy:
            self._repository.keep_for_offline_use()
        return self.folder / "config.json"

    def fetch(self) -> Path:
        self._require_files()
        if not self.weights:
            raise self._not_here() if self.unreachable else InputError(f"{self.name} holds no safetensors and no GGUF")
        if self.unreachable:
            log.info("using the files of %s that are here, since the hub is not: %s", self.name, self.unreachable)
        elif lacking := self.lacking_bytes:
            require_room([(self.folder, lacking)], self.name)
            log.info("fetching %.2f GB of %s into %s", lacking / 1e9, self.name, self.folder)
        self._download(self.files)
        self._repository.keep_for_offline_use()
        return self.folder / self.weights[0].path if self.is_gguf else self.folder

    def _require_files(self) -> None:
        if self.unreachable and not self.files:
            raise self._not_here()

    def _not_here(self) -> InputError:
        return InputError(f"{self.name}: no such path, and it could not be fetched from the hub ({self.unreachable})")

    def _download(self, files: Sequence[HubFile]) -> None:
        """The threads are daemons, so that Ctrl-C need not wait for a shard. The hubs' clients draw the bars."""
        if self.unreachable:
            return
        new = [each for each in files if not (self.folder / each.path).exists()]
        if new:
            partial = [self._repository.partial_path(each) for each in new]
            note_download(self.name, [*(self.folder / each.path for each in new), *partial])
        turns, results = Semaphore(_DOWNLOADS_AT_ONCE), SimpleQueue[HubFile | Exception]()

        def download(file: HubFile) -> None:
            with turns:
                try:
                    self._repository.download(file)
                    results.put(file)
                except Exception as error:
                    results.put(error)

        for file in files:
            Thread(target=download, args=(file,), daemon=True).start()
        shards, done = [each for each in new if is_weights(each)], 0
        for _ in files:
            with self._asking():
                if isinstance(result := results.get(), Exception):
                    raise result
            if result in shards:
                done += 1
                log.info("fetched %s (%d of %d)", result.path, done, len(shards))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (InputError, UnreachableError):
            raise
        except Exception as error:  # the clients' errors have no common base
            raise InputError(
                f"{self.name}: fetching failed, and resumes when run again ({_first_line(error)})"
            ) from None


def _open(name: HubName, options: HubOptions) -> Repository:
    """The clients are slow to import."""
    folder = options.download_dir.expanduser().absolute() if options.download_dir else None
    if name.is_on_modelscope:
        from hetero_moe.hubs.modelscope import ModelScope

        return ModelScope(name.repository, options.revision, folder)
    from hetero_moe.hubs.hugging_face import HuggingFace

    return HuggingFace(name.repository, options.revision, folder)


def _files_in(folder: Path) -> list[HubFile]:
    return [HubFile(str(each.relative_to(folder)), each.stat().st_size) for each in folder.rglob("*") if each.is_file()]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def locate(model: str, options: HubOptions = _NO_OPTIONS) -> Path:
    """A path as it is, and a hub's model once it has been fetched."""
    name = hub_name(model)
    return HubModel(name, options).fetch() if name else Path(model).expanduser()


def locate_config(model: str, options: HubOptions = _NO_OPTIONS, with_tokenizer: bool = True) -> Path:
    """A path as it is, and for a hub's model what `HubModel.describe` returns."""
    name = hub_name(model)
    return HubModel(name, options).describe(with_tokenizer) if name else Path(model).expanduser()


@contextmanager
def named_in_errors(model: str, path: Path) -> Iterator[None]:
    """A hub's model is in a folder that is named by a hash, which tells the user nothing."""
    try:
        yield
    except InputError as error:
        if name := hub_name(model):
            error.args = (str(error).replace(str(path if path.is_dir() else path.parent), name.repository),)
        raise
