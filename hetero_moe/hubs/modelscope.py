"""ModelScope, or the mirror that MODELSCOPE_ENDPOINT names."""

import json
import os
from contextlib import suppress
from pathlib import Path

import xxhash
from modelscope_hub import HubApi
from modelscope_hub.config import get_default_config

from hetero_moe.errors import InputError
from hetero_moe.host.folders import cache_home
from hetero_moe.hubs.repository import HubFile, Repository, UnreachableError
from hetero_moe.weights.files import SourceFile


class ModelScope(Repository):
    """Its cache has one folder for a branch, whose files are replaced as the branch moves on."""

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        self._name, self._revision, self._api = name, revision or "master", HubApi()
        models = (cache or get_default_config().cache_dir) / "models"
        self._folder = models / name.replace("/", "--") / "snapshots" / self._revision
        with suppress(Exception):  # it raises if nothing is cached; older clients had other places
            self._folder = Path(
                self._api.download_repo(name, "model", revision=revision, cache_dir=cache, local_files_only=True)
            )

    @property
    def folder(self) -> Path:
        return self._folder

    def listing(self) -> list[HubFile]:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true"):  # vLLM obeys it for both hubs too
            raise UnreachableError("HF_HUB_OFFLINE is set")
        try:
            entries = self._api.list_repo_files(self._name, "model", revision=self._revision)
        except Exception as error:
            raise UnreachableError(str(error)) from None
        return [HubFile(each.path, each.size, each.blob_id or "", each.sha256) for each in entries if not each.is_dir]

    def read(self, file: HubFile, start: int, stop: int) -> bytes:
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        with self._api.legacy.download_stream(self._name, "model", file.path, self._revision, headers) as reply:
            if reply.status_code != 206 and stop - start < file.size:
                raise InputError(f"{file.path}: this hub does not send parts of files")
            return bytes(reply.content)

    def download(self, file: HubFile) -> None:
        """The client reads a file that it has, to compare its hash. That is for once, and not for every start."""
        path = self.folder / file.path
        record = _record(path)
        if path.is_file() and record.is_file() and record.read_text() == _state(path, file.id):
            return
        self._api.download_file(
            self._name,
            "model",
            file.path,
            revision=self._revision,
            local_dir=self.folder,
            expected_sha256=file.sha256,
            file_size=file.size,
        )
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(_state(path, file.id))

    def partial_path(self, file: HubFile) -> Path:
        return self.folder / f"{file.path}.incomplete"


def _record(path: Path) -> Path:
    return cache_home() / ".checksums" / f"hub-{xxhash.xxh3_128_hexdigest(os.fsencode(path))}"


def _state(path: Path, id: str) -> str:
    return json.dumps({"version": 1, "id": id, "stamp": SourceFile.pin(path).stamp})
