"""The prefix cache beyond the device: the latest pages in host memory, and all of them on disk."""

import hashlib
import json
import queue
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

from hetero_moe.cache.disk import FORMAT_VERSION, PageFiles
from hetero_moe.engine.runner import Runner
from hetero_moe.weights.tensor import Bytes


class PageStore:
    def __init__(self, runner: Runner[Any], identity: object, folder: Path, host_bytes: int, disk_bytes: int) -> None:
        """`identity` is all that decides a page's bytes besides its text."""
        self._runner, sizes = runner, [len(part) for part in runner.read_page(0)]
        self._salt = json.dumps([FORMAT_VERSION, identity, sizes], sort_keys=True).encode()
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
            self._recent[name] = self._runner.read_page(page)
            self._unwritten.add(name)
        self._queue.put(name)

    def restore(self, key: bytes, page: int) -> str | None:
        name = self._name(key)
        tier, parts = ("host", self._recent[name]) if name in self._recent else ("disk", self.files.read(name))
        if not parts:
            return None
        self._runner.write_page(page, parts)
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
