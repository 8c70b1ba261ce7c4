"""Read and write numbered rows of equal length in a file, one system call for each run of rows."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ooc.blocks.io import optional_calls
from ooc.blocks.io.durable import write_at
from ooc.errors import CorruptDataError

# No file system of interest has smaller blocks, so a shorter gap between two rows holds no block of its own.
_BLOCK = 4096


def read_at(descriptor: int, view: memoryview, offset: int, name: str) -> None:
    while view:
        got = optional_calls.read_some(descriptor, view, offset)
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
        for start, stop, offset in self._runs(rows):
            optional_calls.announce(self.descriptor, offset, stop - start)

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), self.row_bytes), np.uint8)
        view = values.reshape(-1).data
        for start, stop, offset in self._runs(rows):
            if optional_calls.read_some(self.descriptor, view[start:stop], offset) < stop - start:
                read_at(self.descriptor, view[start:stop], offset, self.name)
        return values

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        view = values.reshape(-1).data
        for start, stop, offset in self._runs(rows):
            if os.pwrite(self.descriptor, view[start:stop], offset) < stop - start:
                write_at(self.descriptor, view[start:stop], offset)

    def allocate(self, rows: np.ndarray) -> bool:
        """Give disk blocks to those of `rows` that lie in holes. False where that cannot be asked for."""
        if not len(rows) or not self.row_bytes:
            return True
        starts = np.sort(rows) * self.row_bytes + self.offset
        ends = starts + self.row_bytes
        gaps = np.flatnonzero(starts[1:] - ends[:-1] >= _BLOCK)
        spans = zip(starts[np.r_[0, gaps + 1]].tolist(), ends[np.r_[gaps, -1]].tolist(), strict=True)
        return all(optional_calls.allocate(self.descriptor, start, end - start) for start, end in spans)

    def rewrite(self, rows: np.ndarray) -> None:
        """Write the present values of `rows` over themselves, which takes any space that new ones would."""
        self.announce(rows)
        self.write(rows, self.read(rows))

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """For each run of consecutive rows: its bytes within the values, and its place in the file."""
        if not len(rows) or not self.row_bytes:
            return iter(())
        edges = np.concatenate(([0], np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1, [len(rows)]))
        bounds = (edges * self.row_bytes).tolist()
        places = (rows[edges[:-1]] * self.row_bytes + self.offset).tolist()
        return zip(bounds, bounds[1:], places, strict=False)
