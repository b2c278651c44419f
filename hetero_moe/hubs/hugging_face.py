"""Hugging Face, or the mirror that HF_ENDPOINT names.

The client starts an interrupted file anew, and a shard can be 50 GB. So we call its lower layers, which are internal:
pyproject.toml caps its version.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import _shared_blobs
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import hf_raise_for_status, http_backoff, http_stream_backoff

from hetero_moe.errors import InputError
from hetero_moe.host.folders import write_atomically
from hetero_moe.hubs.repository import Commit, HubFile, Repository, UnreachableError, is_inside, slice_of_reply

_TIMEOUT_S = 15


class HuggingFace(Repository):
    """Our store is the client's own cache, which also has a branch's commit in `refs/BRANCH`."""

    token_variable = "HF_TOKEN"

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        self._name = name
        self.revision = revision or "main"
        self.store_root = (cache or Path(constants.HF_HUB_CACHE)) / repo_folder_name(repo_id=name, repo_type="model")
        self._ref = self.store_root / "refs" / self.revision

    def latest_commit(self) -> Commit:
        url = f"{constants.ENDPOINT}/api/models/{self._name}/revision/{quote(self.revision, safe='')}"
        try:
            # Only a rate limit is worth waiting for. If the hub is down, the files on disk should serve at once.
            reply = http_backoff(
                "GET",
                url,
                headers=build_hf_headers(),
                timeout=_TIMEOUT_S,
                retry_on_exceptions=(),
                retry_on_status_codes=429,
            )
            hf_raise_for_status(reply)
            id = str(reply.json()["sha"])
            entries = hub.list_repo_tree(self._name, revision=id, recursive=True)
            files = [_listed(entry) for entry in entries if isinstance(entry, hub.RepoFile)]
        except Exception as error:  # its HTTP client's errors have no common base with its own
            if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
                raise UnreachableError("it has no such repository or revision, or wants HF_TOKEN for it") from None
            raise UnreachableError(str(error)) from None
        return Commit(id, files)

    def read(self, commit: Commit, file: HubFile, start: int, stop: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with http_stream_backoff("GET", self._url(commit, file), headers=headers, timeout=_TIMEOUT_S) as reply:
            hf_raise_for_status(reply)
            return slice_of_reply(reply.iter_bytes(), reply.status_code == 206, start, stop)

    def download(self, commit: Commit, file: HubFile, target: Path) -> None:
        if target.exists() and target.stat().st_size <= file.size:
            self._append_rest(commit, file, target)
            if file.is_at(target):
                return
        target.write_bytes(b"")  # if an earlier try left anything, it was bad
        self._append_rest(commit, file, target)
        if not file.is_at(target):
            target.unlink()
            raise InputError(f"{file.path} arrived damaged; try again")

    def _append_rest(self, commit: Commit, file: HubFile, target: Path) -> None:
        """The hub sends at most 50 GB in one reply, so a larger file is asked for in ranges."""
        most = constants.MAX_HTTP_DOWNLOAD_SIZE
        with target.open("ab") as stream:
            for first in range(0, file.size, most):
                size = min(most, file.size - first)
                span = {"Range": f"bytes={first}-{first + size - 1}"} if file.size > most else {}
                http_get(
                    self._url(commit, file),
                    stream,
                    resume_size=min(size, stream.tell() - first),
                    headers=build_hf_headers() | span,
                    expected_size=size,
                    displayed_filename=file.path,
                )

    def client_folder(self) -> Path:
        id = self._ref.read_text().strip() if self._ref.is_file() else self.revision
        return self.store_root / "snapshots" / (id if is_inside(id) else self.revision)

    def share(self, commit: Commit, files: Sequence[HubFile], folder: Path) -> None:
        if self.client_folder() != folder:
            write_atomically(self._ref, commit.id.encode())

    def _url(self, commit: Commit, file: HubFile) -> str:
        return hub.hf_hub_url(self._name, file.path, revision=commit.id)


def _listed(file: hub.RepoFile) -> HubFile:
    return HubFile(file.path, file.size, file.blob_id, file.lfs.sha256 if file.lfs else None)


# The client moves what it fetches through Xet to a store that all repositories share, and leaves a link as the blob.


def shared_bytes_freed(blob: Path, removed: Collection[Path]) -> int:
    """What such a link's file takes, if no link to it is left once `removed` are gone."""
    cache = blob.parents[2]
    if not (shared := _shared_blobs.shared_blob_target(blob, cache)):
        return 0
    return _shared_blobs.expected_shared_blob_freed_size(shared, blob_paths_to_delete=set(removed), cache_dir=cache)


def remove_shared_blob(blob: Path) -> None:
    """Removes such a link, and its file if no other repository has it."""
    cache = blob.parents[2]
    shared = _shared_blobs.shared_blob_target(blob, cache)
    blob.unlink()
    if shared:
        _shared_blobs.sweep_shared_blob(shared, cache_dir=cache)
