"""Reading scattered rows of a table that stays on disk."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetero_moe.weights.open_file import OpenFile
from hetero_moe.weights.tensor import Bytes, Floats, places_in_files
from hetero_moe.weights.weight import Weight, to_floats


class DiskRows:
    def __init__(self, weight: Weight) -> None:
        self._tensor = weight.main
        self._scale = weight.tensors["weight_scale"].floats().item() if "weight_scale" in weight.tensors else 1
        places = places_in_files(self._tensor)
        files: dict[Path, OpenFile] = {}
        for place in places:
            files[place.file.path] = files.get(place.file.path) or OpenFile(place.file)
        self._files = list(files.values())
        for file in self._files:
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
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
