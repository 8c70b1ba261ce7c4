"""Arrays in host memory, and the sequence 0, 1, 2, ... that needs none."""

import hashlib
import os
import uuid

import numpy as np

from ooc.blocks.boxes import Box, Shape, box_at
from ooc.blocks.dtypes import checked_dtype
from ooc.blocks.reader import Layout, Reader
from ooc.blocks.sink import Sink

_PROCESS = uuid.uuid4().hex
_HASH_PIECE = 2**18


class MemoryReader(Reader):
    """A NumPy array, not copied."""

    def __init__(self, array: np.ndarray, chunks: Shape | None = None) -> None:
        self.dtype = checked_dtype(array.dtype, "The array")
        self.transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        self.array = array.T if self.transposed else array
        self.chunk = chunks[::-1] if chunks and self.transposed else chunks
        self.shape = self.array.shape
        self.layout = Layout(self.shape, stored=False)
        self.name = f"an array of shape {array.shape} in memory"
        if array.ndim == 0:
            self.array = array.astype(self.dtype)
            self.token = f"{self.dtype}:{self.array.tobytes().hex()}"
        else:
            # The address cannot be reused while this reader keeps the array alive.
            place = (_PROCESS, os.getpid(), array.__array_interface__["data"][0])
            self.token = repr((place, self.shape, self.array.strides, array.dtype.str, str(self.dtype)))

    def __reduce__(self) -> tuple:
        # A copy has another address, and must not claim the token of whatever takes the old one.
        if self.transposed:
            return MemoryReader, (self.array.T, self.chunk and self.chunk[::-1])
        return MemoryReader, (self.array, self.chunk)

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.array[box]

    def view(self) -> np.ndarray | None:
        # A subclass may do more in `read`.
        return self.array if type(self) is MemoryReader and self.array.dtype == self.dtype else None

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.shape, self.array.dtype.str, str(self.dtype))).encode())
        flat = self.array.reshape(-1) if self.array.flags.c_contiguous else self.array.flat
        # In pieces, so that Ctrl-C is heard and a strided array is never copied whole.
        for start in range(0, self.array.size, _HASH_PIECE):
            digest.update(flat[start : start + _HASH_PIECE].view(np.uint8).data)
        return digest.hexdigest()


class IotaReader(Reader):
    """`arange(size)`. Kernels that need positions take it as an operand, so it follows every view."""

    def __init__(self, size: int) -> None:
        self.shape = (size,)
        self.dtype = np.dtype(np.int64)
        self.layout = Layout(self.shape, stored=False)
        self.name = self.token = f"arange({size})"

    def read(self, box: Box, out: np.ndarray) -> None:
        # In pieces, which spares a temporary as large as the tile.
        steps = np.arange(min(len(out), 2**14))
        for first in range(0, len(out), 2**14):
            piece = out[first : first + len(steps)]
            np.add(steps[: len(piece)], box[0].start + first, out=piece, casting="unsafe")

    def fingerprint(self) -> str:
        return self.token


class CheckedIotaReader(IotaReader):
    """`arange(size)`, for a gather in which a position out of bounds stands for a `ValueError`."""

    def __init__(self, size: int, complaint: str) -> None:
        super().__init__(size)
        self.complaint, self.token = complaint, repr((size, complaint))


class MemorySink(Sink):
    in_memory = True

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.array = np.empty(shape, dtype)

    def write(self, origin: Shape, block: np.ndarray) -> None:
        self.array[box_at(origin, block.shape)] = block

    def reader(self) -> MemoryReader:
        return MemoryReader(self.array)
