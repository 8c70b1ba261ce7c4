"""A numpy.memmap or a view of one, read from its file, because mapped pages count as resident memory."""

import mmap
import os
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box
from ooc.blocks.dtypes import checked_dtype
from ooc.blocks.io import redo_log
from ooc.blocks.io.places import LocalPlace, changed_error
from ooc.blocks.io.strided import read_box
from ooc.blocks.reader import Layout, Reader


class MappedReader(Reader):
    """Like the memmap itself, it sees later writes, and keeps the old values if the file is replaced."""

    def __init__(self, array: np.ndarray, root: np.memmap, status: os.stat_result) -> None:
        self.place = LocalPlace(os.path.abspath(str(root.filename)))
        self.name = f"the memmap of {self.place.name}"
        self.dtype = checked_dtype(array.dtype, self.name)
        steps = [abs(stride) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
        self.transposed = len(steps) > 1 and steps[0] < steps[-1]
        view = array.T if self.transposed else array
        self.shape, self._strides, self._swapped = view.shape, view.strides, not view.dtype.isnative
        self._offset = root.offset + view.ctypes.data - root.ctypes.data
        self._inode = status.st_ino
        self._mapping: tuple[np.ndarray, np.memmap] | None = (view, root)
        self.layout = Layout(self.shape)
        self._meaning = (self._offset, self.shape, self._strides, str(view.dtype))
        self.token = repr((self.place.address, self._inode, status.st_mtime_ns, self._meaning))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapping": None}

    def read(self, box: Box, out: np.ndarray) -> None:
        try:
            with self.place.open() as blob:
                if os.fstat(blob.fd).st_ino == self._inode:
                    read_box(blob, self._offset, self._strides, box, out)
                    if self._swapped:
                        out.byteswap(inplace=True)
                    return
        except FileNotFoundError:
            pass
        if self._mapping is None:
            raise changed_error(self.place.name)
        out[...] = self._mapping[0][box]

    def check(self) -> None:
        if self._mapping is None and not self._in_place():
            raise changed_error(self.place.name)

    def fingerprint(self) -> str | None:
        if not self._in_place():
            return None
        if self._mapping is not None:
            # Writing to a page that is already dirty changes no time stamp, so make every page clean.
            self._mapping[1].flush()
        return self.place.fingerprint(self._meaning)

    def paths(self) -> tuple[str, ...]:
        return self.place.paths()

    def _in_place(self) -> bool:
        return os.path.exists(self.place.address) and os.stat(self.place.address).st_ino == self._inode


def mapped_reader(array: np.ndarray) -> MappedReader | None:
    """None unless a named file is known to hold just what `array` shows."""
    root: Any = array
    while getattr(root, "base", None) is not None and not isinstance(root.base, mmap.mmap):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or not array.size:
        return None
    if root.filename is None or root.mode == "c":
        return None
    redo_log.recover(root.filename)
    try:
        status = os.stat(root.filename)
    except OSError:
        return None
    return MappedReader(array, root, status) if _maps_file(root, status) else None


def _maps_file(root: np.memmap, status: os.stat_result) -> bool:
    """Whether the name still leads to the file that was mapped."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, _, _, _, inode = line.split(None, 5)[:5]
                low, high = (int(address, 16) for address in span.split(b"-"))
                if low <= root.ctypes.data < high:
                    return int(inode) == status.st_ino
    except OSError:
        pass
    # Without /proc, the best evidence is the size and a sample of the content.
    sample = np.asarray(root).ravel("K").view(np.uint8)[: 2**16].tobytes()
    with LocalPlace(str(root.filename)).open() as blob:
        same_size = isinstance(root.base, mmap.mmap) and root.base.size() == status.st_size
        return same_size and blob.read(root.offset, len(sample)) == sample
