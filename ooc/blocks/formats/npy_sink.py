"""Write a `.npy` file, any box at a time."""

import io
import math

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.flat_sink import FlatSink, prepare_file
from ooc.blocks.formats.npy import npy_reader
from ooc.blocks.reader import Reader


class NpySink(FlatSink):
    def __init__(self, path: str, shape: Shape, dtype: np.dtype, side: str) -> None:
        header = io.BytesIO()
        fields = {"descr": dtype.newbyteorder("<").str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        self.header = header.getvalue()
        self.file_size = len(self.header) + math.prod(shape) * dtype.itemsize
        super().__init__(path, len(self.header), shape, dtype, side, "0")

    def create(self) -> None:
        prepare_file(self.path, self.header, self.file_size)

    def reader(self) -> Reader:
        return npy_reader(self.path)
