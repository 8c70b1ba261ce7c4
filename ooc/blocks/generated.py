"""Long vectors of positions that are worked out from a short table as they are read."""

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
