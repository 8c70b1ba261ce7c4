"""Read and write numbered rows of equal length in a file, one system call for each run of rows."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ooc.blocks.io.durable import write_at
from ooc.errors import CorruptDataError


def read_at(descriptor: int, view: memoryview, offset: int, name: str) -> None:
    while view:
        got = os.preadv(descriptor, [view], offset)
        if not got:
            raise CorruptDataError(f"{name!r} has been cut short. Restore it from a copy.")
        view, offset = view[got:], offset + got


@dataclass(frozen=True)
class RowFile:
    """Rows are int64 vectors, and their values C-contiguous uint8 matrices of `row_bytes` columns."""

    descriptor: int
    offset: int
    row_bytes: int
    name: str

    def announce(self, rows: np.ndarray) -> None:
        """Start fetching `rows`, so that the disk works on all of them at once."""
        if hasattr(os, "posix_fadvise"):
            for start, stop, offset in self._runs(rows):
                os.posix_fadvise(self.descriptor, offset, stop - start, os.POSIX_FADV_WILLNEED)

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), self.row_bytes), np.uint8)
        view = values.reshape(-1).data
        for start, stop, offset in self._runs(rows):
            if os.preadv(self.descriptor, [view[start:stop]], offset) < stop - start:
                read_at(self.descriptor, view[start:stop], offset, self.name)
        return values

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        view = values.reshape(-1).data
        for start, stop, offset in self._runs(rows):
            if os.pwrite(self.descriptor, view[start:stop], offset) < stop - start:
                write_at(self.descriptor, view[start:stop], offset)

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """For each run of consecutive rows: its bytes within the values, and its place in the file."""
        if not len(rows) or not self.row_bytes:
            return iter(())
        edges = np.concatenate(([0], np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1, [len(rows)]))
        bounds = (edges * self.row_bytes).tolist()
        places = (rows[edges[:-1]] * self.row_bytes + self.offset).tolist()
        return zip(bounds, bounds[1:], places, strict=False)
