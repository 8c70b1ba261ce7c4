"""An array that lies uncompressed in one stretch of a file, and headerless binary files."""

import math
import operator
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box, Shape
from ooc.blocks.dtypes import checked_dtype
from ooc.blocks.io.limits import MalformedError, checked_shape
from ooc.blocks.io.places import Place, Version, check_unchanged
from ooc.blocks.io.strided import c_strides, read_box
from ooc.blocks.reader import Layout, Reader

# Over a network, even a small read may use this much to take in many short rows with one request.
_REMOTE_BUFFER = 2**22


class FlatReader(Reader):
    """`shape` is as users see it. `version` is the file's, taken before its header was read."""

    def __init__(
        self,
        place: Place,
        version: Version,
        offset: int,
        shape: Shape,
        dtype: np.dtype,
        *,
        fortran: bool = False,
        name: str | None = None,
    ) -> None:
        self.place, self.version, self.offset = place, version, offset
        self.name = name or place.name
        self.dtype = checked_dtype(dtype, self.name)
        shape = checked_shape(shape, dtype.itemsize, self.name)
        size = math.prod(shape) * dtype.itemsize
        if offset + size > version.size:
            raise MalformedError(
                f"{self.name} is truncated: an array of shape {shape} and dtype {self.dtype} needs a file of "
                f"{offset + size} bytes, and it has {version.size}. Copy or write the file again."
            )
        self.transposed = fortran and len(shape) > 1
        self.shape = shape[::-1] if self.transposed else shape
        self._swapped = not dtype.isnative
        self._strides = c_strides(self.shape, dtype.itemsize)
        self._meaning = (offset, self.shape, str(dtype))
        self.token = repr((place.address, version, self._meaning))
        spare = min(size // 16, _REMOTE_BUFFER) if place.latency else 0
        self.layout = Layout(self.shape, workspace=spare, latency=place.latency)

    def read(self, box: Box, out: np.ndarray) -> None:
        try:
            with self.place.open() as blob:
                read_box(blob, self.offset, self._strides, box, out, self.layout.workspace)
        except OSError:
            self.check()
            raise
        if self._swapped:
            out.byteswap(inplace=True)

    def check(self) -> None:
        check_unchanged(self.place, self.version)

    def fingerprint(self) -> str | None:
        return self.place.fingerprint(self._meaning)

    def paths(self) -> tuple[str, ...]:
        return self.place.paths()


def raw_reader(place: Place, shape: Any, dtype: Any, order: str | None, offset: int | None) -> FlatReader:
    """A file with no header. One side may be -1, and no shape means (-1,)."""
    if dtype is None:
        raise TypeError(f"To read {place.name} as headerless binary, pass dtype= as well as shape=.")
    if order not in (None, "C", "F", "c", "f"):
        raise ValueError(f'order must be "C" or "F", not {order!r}.')
    start = 0 if offset is None else operator.index(offset)
    stored = np.dtype(dtype)
    checked_dtype(stored, place.name)
    sides = [-1] if shape is None else [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
    if start < 0:
        raise ValueError(f"offset must not be negative, and is {start}.")
    if sides.count(-1) > 1 or min(sides, default=0) < -1:
        raise ValueError(
            f"shape={shape!r} has negative sides. Only one may be -1, to be taken from the file."
        )
    version = place.version()
    if -1 in sides:
        available, step = version.size - start, -math.prod(sides) * stored.itemsize
        if available < 0 or step == 0 or available % step:
            raise ValueError(
                f"{place.name} has {available} bytes after offset={start}, which do not fill the shape "
                f"{tuple(sides)} and dtype {stored}. Check shape, dtype and offset."
            )
        sides[sides.index(-1)] = available // step
    return FlatReader(place, version, start, tuple(sides), stored, fortran=order in ("F", "f"))
