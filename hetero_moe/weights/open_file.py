"""A file that a running model goes on reading, and that must therefore keep its content."""

import ctypes
import os
import struct
import threading
import weakref
from contextlib import suppress

from hetero_moe.errors import InputError
from hetero_moe.weights.files import SourceFile

_IN_MODIFY, _IN_ATTRIB, _IN_Q_OVERFLOW = 0x2, 0x4, 0x4000  # from <sys/inotify.h>
_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and a name's length, which is 0 for a file


class OpenFile:
    """It is held open, so that its name may be deleted or replaced meanwhile.

    A write and a mere `touch` both change the time of modification. The kernel's inotify events tell them apart.
    """

    def __init__(self, file: SourceFile) -> None:
        self._path = file.path
        self._size = file.stamp.size
        self._modified_ns = file.stamp.modified_ns
        self._lock = threading.Lock()
        self.descriptor = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)  # -1 if the user has too many
        if self._events >= 0:
            weakref.finalize(self, os.close, self._events)
            libc.inotify_add_watch(self._events, f"/proc/self/fd/{self.descriptor}".encode(), _IN_MODIFY | _IN_ATTRIB)
        self._seen = 0  # the events' masks since the time was last accepted
        self.confirm()

    def confirm(self) -> None:
        """Call it after reading. It raises unless what was read is what the file held when it was pinned."""
        with self._lock:
            status = os.fstat(self.descriptor)
            if (status.st_size, status.st_mtime_ns) == (self._size, self._modified_ns):
                return
            if status.st_size != self._size or not self._was_only_touched():
                raise InputError(f"{self._path} has been overwritten, and the running model reads its weights there")
            self._modified_ns = status.st_mtime_ns
            self._seen = 0

    def _was_only_touched(self) -> bool:
        """Without any event, as when another host has written to a network drive, we must assume the worst."""
        with suppress(OSError):  # no more events, or no inotify
            while events := os.read(self._events, 64 * _EVENT.size):
                for _, mask, _, _ in _EVENT.iter_unpack(events):
                    self._seen |= mask
        return bool(self._seen & _IN_ATTRIB) and not self._seen & (_IN_MODIFY | _IN_Q_OVERFLOW)
