"""`hetero-moe cache`"""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Option

from hetero_moe.convert.quantize_cache import copies_and_origins
from hetero_moe.errors import InputError, printable
from hetero_moe.host.folders import cache_home, private_name
from hetero_moe.hubs.headers import HEADERS
from hetero_moe.hubs.ledger import downloads


class _Kept(NamedTuple):
    kind: str
    name: str
    paths: list[Path]  # files or folders

    @property
    def nbytes(self) -> int:
        """As `du` counts, so that a hole is nothing."""
        files = {file.resolve() for path in self.paths for file in (path, *path.rglob("*")) if file.is_file()}
        return sum(512 * file.stat().st_blocks for file in files)


def cache(
    remove: Annotated[
        list[str] | None, Option(metavar="NAME|KIND", help="Remove what has this name or kind. It can be repeated.")
    ] = None,
    kind: Annotated[str | None, Option(help="Only this kind, such as download or quantized.")] = None,
    kv_cache_dir: Annotated[Path | None, Option(help="Look there too, as given to `serve`.")] = None,
    expert_cache: Annotated[Path | None, Option(help="Look there too, as given to `serve`.")] = None,
) -> None:
    """List or remove the downloads and caches on disk."""
    folders = {"kv": kv_cache_dir, "experts": expert_cache}
    kept = [*_downloads(), *_made_here(), *_private(folders)]
    kept = [each for each in kept if kind in (None, each.kind)]
    if unknown := [word for word in remove or () if not any(word in (each.name, each.kind) for each in kept)]:
        raise InputError(f"nothing that is kept has the name or kind {unknown[0]}; `hetero-moe cache` lists them")
    if remove:
        kept = [each for each in kept if each.name in remove or each.kind in remove]
    sizes = [each.nbytes for each in kept]
    for each, size in zip(kept, sizes, strict=True):
        print(f"{each.kind:10} {size / 1e9:8.2f} GB  {printable(each.name)}")
        for path in each.paths if remove else ():
            _remove(path)
    print(f"{'removed' if remove else 'in all':10} {sum(sizes) / 1e9:8.2f} GB")


def _downloads() -> Iterator[_Kept]:
    paths: dict[str, list[Path]] = defaultdict(list)
    for each in downloads():
        paths[each.name] += [*each.files, each.record]
    return (_Kept("download", name, own) for name, own in sorted(paths.items()))


def _made_here() -> Iterator[_Kept]:
    for folder, origins in copies_and_origins().items():
        yield _Kept("quantized", ", ".join(origins) or folder.name, [folder])
    for kind, name in (("headers", HEADERS), ("checksums", ".checksums")):
        if (folder := cache_home() / name).is_dir():
            yield _Kept(kind, str(folder), [folder])


def _private(parents: dict[str, Path | None]) -> Iterator[_Kept]:
    for kind, parent in parents.items():
        if parent and (folder := parent.expanduser() / private_name(kind)).is_dir():
            yield _Kept(kind, str(folder), [folder])


def _remove(path: Path) -> None:
    """Hugging Face's cache has links to blobs, which other revisions may share."""
    if path.is_symlink():
        blob = Path(os.path.normpath(path.parent / path.readlink()))
        path.unlink()
        links = blob.parent.parent.glob("snapshots/**/*")
        if blob.parent.name == "blobs" and not any(each.resolve() == blob.resolve() for each in links):
            blob.unlink(missing_ok=True)
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
