"""`hetero-moe cache`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.errors import InputError, printable
from hetero_moe.host.folders import private_name
from hetero_moe.hubs import kept as disk
from hetero_moe.hubs.kept import Kept

_LEAST_SHOWN_BYTES = 5e6  # less would be printed as 0.00 GB


def cache(
    remove: Annotated[
        list[str] | None, Option(metavar="NAME|KIND", help="Remove what has this name or kind. It can be repeated.")
    ] = None,
    kind: Annotated[str | None, Option(help="Only this kind, such as download, outdated or quantized.")] = None,
    kv_cache_dir: Annotated[Path | None, Option(help="Look there too, as given to `serve`.")] = None,
    expert_cache: Annotated[Path | None, Option(help="Look there too, as given to `serve`.")] = None,
) -> None:
    """List or remove the downloads and caches on disk."""
    everything = [*disk.everything_kept(), *_private({"kv": kv_cache_dir, "experts": expert_cache})]
    shown = [kept for kept in everything if kind in (None, kept.kind)]
    for word in remove or ():
        if not any(_is_named(kept, word) for kept in shown):
            raise InputError(f"nothing that is kept has the name or kind {word}; `hetero-moe cache` lists them")
    if remove:
        shown = [kept for kept in shown if any(_is_named(kept, word) for word in remove)]
    for kept in shown:
        print(_line(kept, everything))
    paths = disk.removable(shown, everything)
    size = disk.freed_bytes(paths)
    if remove:
        disk.remove(paths, shown)
    print(f"{'removed' if remove else 'in all':10} {size / 1e9:8.2f} GB")


def _is_named(kept: Kept, word: str) -> bool:
    is_a_download = word == "download" and kept.kind == "outdated"
    return word in (kept.kind, *kept.names, ", ".join(kept.names)) or is_a_download


def _line(kept: Kept, everything: list[Kept]) -> str:
    """Its size is what removing it would free. A download's older commits would go with it."""
    staying = [each for each in everything if not (each.kind == "outdated" and each.names == kept.names)]
    own = disk.freed_bytes(disk.removable([kept], staying))
    shared = disk.freed_bytes(kept.paths) - own
    note = f" (and {shared / 1e9:.2f} GB that others use too)" if shared >= _LEAST_SHOWN_BYTES else ""
    return f"{kept.kind:10} {own / 1e9:8.2f} GB  {printable(', '.join(kept.names))}{note}"


def _private(parents: dict[str, Path | None]) -> list[Kept]:
    folders = {kind: parent.expanduser() / private_name(kind) for kind, parent in parents.items() if parent}
    return [Kept(kind, [str(folder)], {folder}) for kind, folder in folders.items() if folder.is_dir()]
