"""Tiled experts in shared memory that outlasts the process: one file for each layer.

A file's name is a hash of all that decides its bytes and their nodes, and it gets that name only once it is whole. So
there is no manifest to go stale. A process holds a shared lock on each file that it maps.
"""

import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hetero_moe import _kernels
from hetero_moe.devices.cpu.tiles import load_matrix, matrix_shape
from hetero_moe.errors import InputError
from hetero_moe.host.folders import file_system, private_folder
from hetero_moe.weights.params import Role
from hetero_moe.weights.weight import Weight, by_layer

log = logging.getLogger(__name__)

_HUGE_PAGE = 2 << 20
_TRY_EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB
_POLL_S = 0.05


@contextmanager
def _locked(path: Path, flags: int, lock: int) -> Iterator[int]:
    file = os.open(path, flags, 0o600)
    try:
        fcntl.flock(file, lock)
        yield file
    finally:
        os.close(file)


def _is_named(descriptor: int, path: Path) -> bool:
    """Another process may have renamed or removed the file before we had its lock."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


class SharedTiles:
    def __init__(self, parent: Path, context: _kernels.Context, cache_key: object, hosted: Iterable[Weight]) -> None:
        """Attaches those of the hosted experts that are there, and changes nothing."""
        if (kind := file_system(parent)) not in ("tmpfs", "hugetlbfs"):
            raise InputError(f"--expert-cache {parent} is on {kind}; it needs tmpfs (such as /dev/shm) or hugetlbfs")
        self.folder = private_folder(parent, "experts", "--expert-cache")
        self._is_reserved = kind == "hugetlbfs"  # its pages have been set aside, and are not the host's to give
        self._context, self._cache_key = context, cache_key
        self._page = max(_HUGE_PAGE, os.statvfs(self.folder).f_bsize)
        self._has_small_pages = False
        layers = by_layer(weight for weight in hosted if weight.param.role is Role.EXPERTS)
        self._sizes = dict(map(self._layout, layers.values()))
        self._attached = {path: file for path in self._sizes if (file := self._attach(path))}
        self.missing_bytes = sum(sum(sizes) for path, sizes in self._sizes.items() if path not in self._attached)
        # What the experts need not take from the host's available memory.
        total_bytes = sum(map(sum, self._sizes.values()))
        self.provided_bytes = total_bytes if self._is_reserved else total_bytes - self.missing_bytes

    def describe(self) -> str:
        return f"{len(self._attached)} of {len(self._sizes)} layers attached in {self.folder}"

    def sweep(self) -> None:
        """Frees what no process is using: other weights, other layouts, and what a crash has left half written."""
        for path in [*self.folder.glob("*.tiles"), *self.folder.glob("*.part")]:
            with (
                suppress(BlockingIOError, FileNotFoundError),
                _locked(path, os.O_RDONLY, _TRY_EXCLUSIVE),
            ):
                path.unlink()

    def check_room(self, needed: int) -> None:
        """Call it before anything is written, since a full tmpfs would answer with SIGBUS."""
        status = os.statvfs(self.folder)
        if status.f_blocks and (free := status.f_bavail * status.f_frsize) < needed:
            raise InputError(
                f"--expert-cache: the experts need {needed / 1e9:.2f} GB more in {self.folder.parent}, which has "
                f"{free / 1e9:.2f} GB free; mount it with a larger size= (in Docker, --shm-size)"
            )

    def load(self, weights: Sequence[Weight]) -> list[_kernels.Matrix]:
        path, _ = self._layout(weights)
        part = path.with_suffix(".part")
        while not (file := self._attached.pop(path, None) or self._attach(path)):
            # Waiting for the lock would be for ever: whoever is building the file goes on to use it.
            with suppress(BlockingIOError), _locked(part, os.O_RDWR | os.O_CREAT, _TRY_EXCLUSIVE) as descriptor:
                if _is_named(descriptor, part):
                    matrices = self._build(descriptor, self._sizes[path], weights)
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                    with suppress(FileNotFoundError):  # somebody has freed the cache meanwhile
                        part.rename(path)
                    return matrices
            time.sleep(_POLL_S)
        return [_kernels.Matrix(self._context, *matrix_shape(weight), file) for weight in weights]

    def _layout(self, weights: Sequence[Weight]) -> tuple[Path, list[int]]:
        """A layer's file, and the bytes of each NUMA node's part of it."""
        context = self._context
        shards = {each.param.name: _kernels.Matrix.bytes_by_node(context, *matrix_shape(each)) for each in weights}
        key = [_kernels.LAYOUT_VERSION, self._cache_key, weights[0].param.first_expert, context.bound_nodes, shards]
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
        sizes = [-(-sum(node) // self._page) * self._page for node in zip(*shards.values(), strict=True)]
        return self.folder / f"{name}.tiles", sizes

    def _attach(self, path: Path) -> _kernels.SharedFile | None:
        with suppress(FileNotFoundError), _locked(path, os.O_RDONLY, fcntl.LOCK_SH) as descriptor:
            if os.fstat(descriptor).st_size == sum(sizes := self._sizes[path]):
                return _kernels.SharedFile(self._context, descriptor, sizes, self._page, False)
        return None

    def _build(self, descriptor: int, sizes: list[int], weights: Sequence[Weight]) -> list[_kernels.Matrix]:
        os.ftruncate(descriptor, 0)
        self.check_room(sum(sizes))
        os.ftruncate(descriptor, sum(sizes))
        try:
            file = _kernels.SharedFile(self._context, descriptor, sizes, self._page, True)
        except MemoryError:
            raise InputError(
                f"--expert-cache: {self.folder.parent} has run out of pages; see vm.nr_hugepages"
            ) from None
        if not (self._is_reserved or file.take_huge_pages(self._context) or self._has_small_pages):
            self._has_small_pages = True
            log.warning("some of the expert cache may be in small pages, which is slower; mount it with huge=always")
        return [load_matrix(self._context, weight, file) for weight in weights]
