"""The prefix cache beyond the device: the latest pages in host memory, and all of them on disk."""

import hashlib
import json
import queue
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Protocol

from hetero_moe.cache.disk import FORMAT_VERSION, PageFiles
from hetero_moe.weights.tensor import Bytes


class Pages(Protocol):
    """The pool's memory. A page has one part for each rank that holds something of its own."""

    def read_page(self, page: int) -> list[Bytes]: ...

    def write_page(self, page: int, parts: list[Bytes]) -> None: ...


class PageStore:
    def __init__(self, pages: Pages, cache_key: object, folder: Path, host_bytes: int, disk_bytes: int) -> None:
        """`cache_key` is all that decides a page's bytes besides its text."""
        self._pages = pages
        sizes = [len(part) for part in pages.read_page(0)]
        self._salt = json.dumps([FORMAT_VERSION, cache_key, sizes], sort_keys=True).encode()
        self._recent: OrderedDict[str, list[Bytes]] = OrderedDict()  # oldest first
        self._room = max(1, host_bytes // sum(sizes))
        self.files = PageFiles(folder, disk_bytes, sizes)
        self._unwritten: set[str] = set()
        self._queue: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._write, daemon=True).start()

    def has(self, key: bytes) -> bool:
        return (name := self._name(key)) in self._recent or self.files.has(name)

    def keep(self, key: bytes, page: int) -> None:
        if (name := self._name(key)) in self._recent:
            self._recent.move_to_end(name)
        elif not self.files.has(name):
            if not self._make_room():
                return  # the disk is behind. There is another chance when the sequence ends.
            self._recent[name] = self._pages.read_page(page)
            self._unwritten.add(name)
        self._queue.put(name)

    def restore(self, key: bytes, page: int) -> str | None:
        name = self._name(key)
        tier = "host" if name in self._recent else "disk"
        parts = self._recent.get(name) or self.files.read(name)
        if not parts:
            return None
        self._pages.write_page(page, parts)
        return tier

    def flush(self) -> None:
        self._queue.join()

    def close(self) -> None:
        self._queue.put(None)
        self.flush()

    def _name(self, key: bytes) -> str:
        return hashlib.sha256(self._salt + key).hexdigest()

    def _make_room(self) -> bool:
        if len(self._recent) == self._room:
            if (oldest := next((name for name in self._recent if name not in self._unwritten), None)) is None:
                return False
            del self._recent[oldest]
        return True

    def _write(self) -> None:
        while name := self._queue.get():
            parts = self._recent.get(name)
            self.files.keep(name, parts)
            if parts:
                self._unwritten.discard(name)
            self._queue.task_done()
        self._queue.task_done()
