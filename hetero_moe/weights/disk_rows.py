"""Reading scattered rows of a table that stays on disk."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetero_moe.errors import InputError
from hetero_moe.weights.files import SourceFile
from hetero_moe.weights.tensor import Bytes, Floats, places_in_files
from hetero_moe.weights.weight import Weight, to_floats


class _OpenFile:
    """It is held open, so that its name may be deleted or replaced while the model runs."""

    def __init__(self, file: SourceFile) -> None:
        self._file, self.descriptor = file, os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def confirm(self) -> None:
        status, stamp = os.fstat(self.descriptor), self._file.stamp
        if (status.st_size, status.st_mtime_ns) != (stamp.size, stamp.modified_ns):
            raise InputError(f"{self._file.path} has been overwritten, and the running model reads its table there")


class DiskRows:
    def __init__(self, weight: Weight) -> None:
        self._tensor = weight.main
        self._scale = weight.tensors["weight_scale"].floats().item() if "weight_scale" in weight.tensors else 1
        places = places_in_files(self._tensor)
        files: dict[Path, _OpenFile] = {}
        for place in places:
            files[place.file.path] = files.get(place.file.path) or _OpenFile(place.file)
        self._files = list(files.values())
        self._first_rows = np.cumsum([0, *(place.rows for place in places)])
        self._offsets = np.array([place.offset for place in places])
        self._descriptors = np.array([files[place.file.path].descriptor for place in places])

    def read(self, rows: NDArray[Any]) -> Floats:
        distinct, order = np.unique(rows, return_inverse=True)
        if self._files:
            stored = self._from_files(distinct)
        else:  # a rehearsal's table is computed
            stored = np.concatenate([self._tensor.read(row, row + 1) for row in distinct.tolist()])
        return (to_floats(self._tensor, stored) * np.float32(self._scale))[order]

    def _from_files(self, rows: NDArray[Any]) -> Bytes:
        """All rows are asked for before any is waited for, so that the disk reads them side by side."""
        size, pieces = self._tensor.row_bytes, self._first_rows.searchsorted(rows, "right") - 1
        offsets = self._offsets[pieces] + (rows - self._first_rows[pieces]) * size
        places = list(zip(self._descriptors[pieces].tolist(), offsets.tolist(), strict=True))
        for descriptor, offset in places:
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        data = bytearray().join([os.pread(descriptor, size, offset) for descriptor, offset in places])
        for file in self._files:
            file.confirm()
        return np.frombuffer(data, np.uint8).reshape(-1, size)
