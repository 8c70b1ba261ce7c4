"""Write an array that lies uncompressed in one stretch of a file, any box at a time."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.io import durable
from ooc.blocks.io.checksums import crc32c, file_crc32c
from ooc.blocks.io.ledger import LocalSink, Record
from ooc.blocks.io.strided import padded_pieces


class FlatSink(LocalSink):
    """Its values begin `offset` bytes into the file, in C order and little-endian."""

    def __init__(self, path: str, offset: int, shape: Shape, dtype: np.dtype, side: str, label: str) -> None:
        super().__init__(path, side, label, lasting=True)
        self.offset, self.shape, self.dtype = offset, shape, dtype
        # A box's origin and shape, and the checksum that the file has no room for.
        self.record_length = 2 * len(shape) + 1

    def _spans(self, origin: Shape, shape: Shape) -> Iterator[tuple[int, int]]:
        """The offset and length of each stretch of the file that a box fills, in C order."""
        strides = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape))]
        axis = max((i for i in range(len(shape)) if shape[i] != self.shape[i]), default=0)
        first = self.offset + sum(at * stride for at, stride in zip(origin, strides, strict=True))
        length = math.prod(shape[axis:]) * self.dtype.itemsize
        steps = [range(0, shape[i] * strides[i], strides[i]) for i in range(axis)]
        return ((first + sum(offsets), length) for offsets in itertools.product(*steps))

    def write(self, origin: Shape, block: np.ndarray) -> None:
        if not block.size:
            return
        spans = self._spans(origin, block.shape)
        offset, room = next(spans)
        first, value = offset, 0
        with durable.opened(self.path, os.O_WRONLY) as descriptor:
            for piece in padded_pieces(block, block.shape, self.dtype):
                value, data = crc32c(piece, value), piece.data
                while data:
                    if not room:
                        offset, room = next(spans)
                    part, data = data[:room], data[room:]
                    offset, room = durable.write_at(descriptor, part, offset), room - len(part)
            # A block that ends its rows completes their pages. Starting sooner would write them many times.
            if not block.ndim or origin[-1] + block.shape[-1] == self.shape[-1] or block.ndim == 1:
                start = first - (origin[-1] * self.dtype.itemsize if block.ndim > 1 else 0)
                durable.start_writeback(descriptor, start, offset - start)
        self._wrote((*origin, *block.shape, value))

    def _make_durable(self, records: list[Record]) -> list[Record]:
        durable.sync_path(self.path)
        return records

    def _damage(self, records: Iterator[Record]) -> str | None:
        ndim = len(self.shape)
        with open(self.path, "rb", buffering=0) as file:
            for record in records:
                origin, shape = record[:ndim], record[ndim:-1]
                inside = all(a + n <= size for a, n, size in zip(origin, shape, self.shape, strict=True))
                if not inside or file_crc32c(file, self._spans(origin, shape)) != record[-1]:
                    return f"the finished block at {origin} is damaged"
        return None

    def finish(self, marks: Mapping[str, int] | None = None) -> list[str]:
        return [self.path]


def prepare_file(path: str, header: bytes, size: int) -> None:
    """Give the file its header and its full size, and keep the values that it holds."""
    with durable.opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
        durable.write_at(descriptor, header, 0)
        os.ftruncate(descriptor, size)
