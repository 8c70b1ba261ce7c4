"""Long vectors of positions that are worked out from a short table as they are read."""

import bisect
import hashlib

import numpy as np

from ooc.blocks.boxes import Box
from ooc.blocks.reader import Layout, Reader


class _TableReader(Reader):
    def __init__(self, size: int, table: np.ndarray) -> None:
        self.table = np.ascontiguousarray(table, np.int64)
        self.shape = (size,)
        self.dtype = np.dtype(np.int64)
        self.layout = Layout(self.shape, stored=False)
        self.name = f"{size} positions"
        self.token = f"{type(self).__name__}:{size}:{hashlib.sha256(self.table.data).hexdigest()}"

    def fingerprint(self) -> str:
        return self.token


class SlotReader(_TableReader):
    """For each of `size` positions, the last place at which `positions` names it, or else -1."""

    def __init__(self, size: int, positions: np.ndarray) -> None:
        named, from_end = np.unique(positions[::-1], return_index=True)
        super().__init__(size, np.stack([named, len(positions) - 1 - from_end]))

    def read(self, box: Box, out: np.ndarray) -> None:
        first, last = np.searchsorted(self.table[0], [box[0].start, box[0].stop])
        named, slots = self.table[:, first:last]
        out[...] = -1
        out[named - box[0].start] = slots


class RunReader(_TableReader):
    """`repeat(arange(len(counts)), counts)`."""

    def __init__(self, counts: np.ndarray) -> None:
        super().__init__(int(counts.sum()), np.cumsum(counts))

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = np.searchsorted(self.table, np.arange(box[0].start, box[0].stop), "right")


class _ShiftedReader(Reader):
    """Positions that run on evenly, except at some ascending marks. A range of marks is never listed."""

    def __init__(self, size: int, marks: range | np.ndarray) -> None:
        self.marks, self.shape, self.dtype = marks, (size,), np.dtype(np.int64)
        self.layout = Layout(self.shape, stored=False)
        self.name = f"{size} positions"
        summary = marks if isinstance(marks, range) else hashlib.sha256(marks.data).hexdigest()
        self.token = f"{type(self).__name__}:{size}:{summary}"

    def _marks_in(self, side: slice) -> tuple[int, np.ndarray]:
        """How many marks lie before `side`, and how many at each place within it."""
        first, last = (bisect.bisect_left(self.marks, end) for end in (side.start, side.stop))
        inside = self.marks[first:last]
        inside = np.arange(inside.start, inside.stop, inside.step) if isinstance(inside, range) else inside
        return first, np.bincount(inside - side.start, minlength=side.stop - side.start)

    def fingerprint(self) -> str:
        return self.token


def _moved_by_rank(positions: range | np.ndarray, sign: int) -> range | np.ndarray:
    """`positions + sign * arange(len(positions))`."""
    if isinstance(positions, range):
        step = positions.step + sign
        return range(positions.start, positions.start + len(positions) * step, step)
    return positions + sign * np.arange(len(positions))


class KeptReader(_ShiftedReader):
    """`delete(arange(length), gone)`, for distinct ascending positions. A range must not be unbroken."""

    def __init__(self, length: int, gone: range | np.ndarray) -> None:
        super().__init__(length - len(gone), _moved_by_rank(gone, -1))
        self.spacing = length / max(length - len(gone), 1)

    def read(self, box: Box, out: np.ndarray) -> None:
        before, steps = self._marks_in(box[0])
        steps[0] += box[0].start + before - 1
        steps += 1
        np.cumsum(steps, out=out)


class InterleavedReader(_ShiftedReader):
    """`insert(arange(length), places, length + arange(len(places)))`, for ascending places."""

    # Both the old positions and the new ones run on without a gap.
    spacing = 1

    def __init__(self, length: int, places: range | np.ndarray) -> None:
        super().__init__(length + len(places), _moved_by_rank(places, 1))

    def read(self, box: Box, out: np.ndarray) -> None:
        before, is_new = self._marks_in(box[0])
        new = np.flatnonzero(is_new)
        np.cumsum(np.subtract(1, is_new, out=is_new), out=out)
        out += box[0].start - before - 1
        out[new] = self.shape[0] - len(self.marks) + before + np.arange(len(new))
