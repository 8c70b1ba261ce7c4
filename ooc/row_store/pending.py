"""Hold the rows written since the last flush: in memory while the budget lasts, and then on disk.

Rows are int64 vectors, and their values C-contiguous uint8 matrices.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from ooc.blocks.io.optional_calls import stop_reading_ahead
from ooc.blocks.io.rows import RowFile
from ooc.options import Options

# For each row in memory: its number and slot, and the copies of them that merging makes.
_INDEX_BYTES = 48
# For each row of a piece: its number in several forms, and Python's integers for the system calls.
_PIECE_ROW_BYTES = 64
# A piece of this many bytes already spreads Python's overhead thin, and larger ones only take memory.
_LARGEST_PIECE = 2**22


class Pool:
    """One budget, and the tables that share it.

    Pending rows may take half of it. While a table doubles its buffer, the old one exists beside the new,
    which takes up to a quarter more. The rest is for the pieces in which rows are read and written.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        # One lock for all, since any table may make another spill.
        self.lock = threading.RLock()
        self.members: weakref.WeakSet[PendingRows] = weakref.WeakSet()

    def piece_rows(self, row_bytes: int) -> int:
        return max(min(self.budget // 32, _LARGEST_PIECE) // (row_bytes + _PIECE_ROW_BYTES), 1)

    def spare(self) -> int:
        return self.budget // 2 - sum(member.nbytes for member in self.members)

    def make_room(self, size: int) -> None:
        """Spill the largest members until `size` more bytes fit, or none holds anything."""
        while self.spare() < size and (in_memory := [member for member in self.members if member.nbytes]):
            max(in_memory, key=lambda member: member.nbytes).spill()


_shared: weakref.WeakValueDictionary[int | None, Pool] = weakref.WeakValueDictionary()
_sharing = threading.Lock()


def shared_pool(options: Options) -> Pool:
    """The pool of all tables that have no `memory` of their own, and were opened under the same default."""
    with _sharing:
        return _shared.get(options.memory) or _shared.setdefault(options.memory, Pool(options.budget))


class Overflow:
    """Rows on disk, in files without names, which go with the process. Even their index is on disk."""

    def __init__(self, folder: str, table_rows: int, row_bytes: int) -> None:
        self.count = 0
        os.makedirs(folder, exist_ok=True)
        self._files = [tempfile.TemporaryFile(dir=folder, buffering=0) for _ in range(3)]  # noqa: SIM115
        for file in self._files:
            weakref.finalize(self, file.close)
        self._values, self._rows, self._slots = (
            RowFile(file.fileno(), 0, width, folder)
            for file, width in zip(self._files, (row_bytes, 8, 8), strict=True)
        )
        # The index has an entry for every row of the table: its slot plus one. The file is sparse, and
        # what was never written reads as zero, which so means that the row has no slot.
        os.ftruncate(self._slots.descriptor, 8 * table_rows)
        stop_reading_ahead(self._slots.descriptor)

    def find(self, rows: np.ndarray) -> np.ndarray:
        return self._slots.read(rows).view(np.int64).reshape(-1) - 1

    def read(self, slots: np.ndarray) -> np.ndarray:
        self._values.announce(slots)
        return self._values.read(slots)

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        slots = self.find(rows)
        new = slots < 0
        fresh = slots[new] = np.arange(self.count, self.count + np.count_nonzero(new))
        self._values.write(slots, values)
        self._rows.write(fresh, rows[new].view(np.uint8))
        # If the disk fills from here on, a retry gives some rows a second, later slot, which wins.
        self.count += len(fresh)
        self._slots.write(rows[new], (fresh + 1).view(np.uint8))

    def batches(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, self.count, size):
            slots = np.arange(start, min(start + size, self.count))
            yield self._rows.read(slots).view(np.int64).reshape(-1), self._values.read(slots)


class PendingRows:
    """The unflushed rows of one table. Callers hold the pool's lock."""

    def __init__(self, pool: Pool, folder: str, table_rows: int, row_bytes: int) -> None:
        self._pool, self.folder, self._table_rows, self._row_bytes = pool, folder, table_rows, row_bytes
        self.piece_rows = pool.piece_rows(row_bytes)
        self.clear()
        with pool.lock:
            pool.members.add(self)

    def clear(self) -> None:
        self._overflow: Overflow | None = None
        self._clear_memory()

    def _clear_memory(self) -> None:
        # Sorted rows with their slots, each run under half as long as the one before. Inserting into
        # a single run would cost every step as much as all the steps before it.
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []
        self._used = 0
        self._values = np.empty((0, self._row_bytes), np.uint8)

    @property
    def nbytes(self) -> int:
        """The memory that the buffer and its index take, counting the slots that are still empty."""
        return len(self._values) * (self._row_bytes + _INDEX_BYTES)

    @property
    def count(self) -> int:
        """How many rows `batches` gives."""
        return sum(len(rows) for rows, _ in self._runs) + (self._overflow.count if self._overflow else 0)

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All the rows. Of two values for one row, the later is the newer."""
        if self._overflow:
            yield from self._overflow.batches(self.piece_rows)
        yield from self._batches_in_memory()

    def read(self, rows: np.ndarray, file: RowFile) -> np.ndarray:
        """The newest values of `rows`; those that are not pending come from `file`."""
        slots = self._find(rows)
        absent = np.flatnonzero(slots < 0)
        values = np.empty((len(rows), self._row_bytes), np.uint8)
        values[slots >= 0] = self._values[slots[slots >= 0]]
        if self._overflow:
            slots = self._overflow.find(rows[absent])
            values[absent[slots >= 0]] = self._overflow.read(slots[slots >= 0])
            absent = absent[slots < 0]
        file.announce(rows[absent])
        values[absent] = file.read(rows[absent])
        return values

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """`rows` are sorted and distinct."""
        slots = self._find(rows)
        if self._used + np.count_nonzero(slots < 0) > len(self._values):
            self._grow(len(rows))
            slots = self._find(rows)
        new = slots < 0
        fresh = slots[new] = np.arange(self._used, self._used + np.count_nonzero(new))
        self._used += len(fresh)
        self._values[slots] = values
        if len(fresh):
            self._runs.append((rows[new], fresh))
        while len(self._runs) > 1 and len(self._runs[-2][0]) <= 2 * len(self._runs[-1][0]):
            self._merge_last()

    def spill(self) -> None:
        if self._overflow is None:
            self._overflow = Overflow(self.folder, self._table_rows, self._row_bytes)
        for rows, values in self._batches_in_memory():
            self._overflow.write(rows, values)
        self._clear_memory()

    def _grow(self, extra: int) -> None:
        """Double, within what the pool allows, so that `extra` more rows fit."""
        cost = self._row_bytes + _INDEX_BYTES
        self._pool.make_room(max(extra, len(self._values)) * cost)
        grown = np.empty((len(self._values) + max(extra, len(self._values)), self._row_bytes), np.uint8)
        grown[: self._used] = self._values[: self._used]
        self._values = grown

    def _find(self, rows: np.ndarray) -> np.ndarray:
        """Each row's slot in memory, or -1."""
        found = np.full(len(rows), -1)
        for known, slots in self._runs:
            at = np.minimum(known.searchsorted(rows), len(known) - 1)
            hit = known[at] == rows
            found[hit] = slots[at[hit]]
        return found

    def _merge_last(self) -> None:
        rows, slots = map(np.concatenate, zip(*self._runs[-2:], strict=True))
        order = rows.argsort(kind="stable")
        self._runs[-2:] = [(rows[order], slots[order])]

    def _batches_in_memory(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while len(self._runs) > 1:
            self._merge_last()
        for rows, slots in self._runs:
            for start in range(0, len(rows), self.piece_rows):
                piece = slice(start, start + self.piece_rows)
                yield rows[piece], self._values[slots[piece]]
