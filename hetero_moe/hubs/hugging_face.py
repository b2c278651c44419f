"""Hugging Face, or the mirror that HF_ENDPOINT names."""

import fcntl
import hashlib
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from hetero_moe.errors import InputError
from hetero_moe.hubs.repository import HubFile, Repository, UnreachableError

_TIMEOUT_S = 15


class HuggingFace(Repository):
    """Its cache has `blobs/SHA256`, links to those in `snapshots/COMMIT/`, and a branch's commit in `refs/BRANCH`."""

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        self._name, self._revision = name, revision or "main"
        self._cache = cache or Path(constants.HF_HUB_CACHE)
        self._root = self._cache / repo_folder_name(repo_id=name, repo_type="model")
        self._ref = self._root / "refs" / self._revision
        self._commit = self._ref.read_text().strip() if self._ref.is_file() else self._revision

    @property
    def folder(self) -> Path:
        return self._root / "snapshots" / self._commit

    def listing(self) -> list[HubFile]:
        try:
            self._commit = str(hub.model_info(self._name, revision=self._revision, timeout=_TIMEOUT_S).sha)
        except Exception as error:  # its HTTP client's errors have no common base with its own
            if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
                raise UnreachableError("it has no such repository or revision, or wants HF_TOKEN for it") from None
            raise UnreachableError(str(error)) from None
        entries = hub.list_repo_tree(self._name, revision=self._commit, recursive=True)
        files = (each for each in entries if isinstance(each, hub.RepoFile))
        return [HubFile(each.path, each.size, each.blob_id, each.lfs.sha256 if each.lfs else None) for each in files]

    def read(self, file: HubFile, start: int, stop: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with hub.get_session().stream("GET", self._url(file), headers=headers, timeout=_TIMEOUT_S) as reply:
            hf_raise_for_status(reply)
            if reply.status_code != 206 and stop - start < file.size:
                raise InputError(f"{file.path}: this hub does not send parts of files")
            return reply.read()

    def download(self, file: HubFile) -> None:
        if (self.folder / file.path).exists():
            return
        if file.sha256 and file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            self._download_blob(file)
        hub.hf_hub_download(self._name, file.path, revision=self._commit, cache_dir=self._cache)

    def lacking_bytes(self, file: HubFile) -> int:
        return 0 if self._blob(file).exists() else super().lacking_bytes(file)

    def partial_path(self, file: HubFile) -> Path:
        return self._root / "blobs" / f"{file.sha256}.incomplete"

    @property
    def has_offline_copy(self) -> bool:
        return self._ref.is_file() and any((self._root / "snapshots" / self._ref.read_text().strip()).glob("*"))

    def keep_for_offline_use(self) -> None:
        if self._commit != self._revision and (not self._ref.is_file() or self._ref.read_text() != self._commit):
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            self._ref.write_text(self._commit)

    def _url(self, file: HubFile) -> str:
        return hub.hf_hub_url(self._name, file.path, revision=self._commit)

    def _blob(self, file: HubFile) -> Path:
        return self._root / "blobs" / str(file.sha256)

    def _download_blob(self, file: HubFile) -> None:
        """The hub's client starts an interrupted file anew, and a shard can be 50 GB."""
        blob, part = self._blob(file), self.partial_path(file)
        blob.parent.mkdir(parents=True, exist_ok=True)
        if blob.exists():
            return
        with part.open("a+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)  # a launcher's ranks all come here at once
            if blob.exists():
                return
            http_get(
                self._url(file),
                stream,
                resume_size=stream.seek(0, 2),
                headers=build_hf_headers(),
                expected_size=file.size,
                displayed_filename=file.path,
            )
            stream.seek(0)
            if hashlib.file_digest(stream, "sha256").hexdigest() != file.sha256:
                part.unlink()
                raise InputError(f"{file.path} arrived damaged; try again")
            part.rename(blob)
