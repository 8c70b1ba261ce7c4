"""NumPy's .npy files."""

import ast
import os
import re
from typing import NamedTuple

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import BFLOAT16, checked_dtype
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.io import redo_log
from ooc.blocks.io.limits import MalformedError, checked_shape
from ooc.blocks.io.places import LocalPlace, Place, place_of

MAGIC = b"\x93NUMPY"
# NumPy's own limit.
_MAX_HEADER = 10_000
# NumPy pads a header to a multiple of 64 bytes, and nearly all come to this.
_USUAL_HEADER = 128


class Header(NamedTuple):
    shape: Shape
    # In the stored byte order.
    dtype: np.dtype
    fortran_order: bool
    # Where the values begin.
    offset: int


def read_header(path: str | os.PathLike[str] | Place) -> Header:
    place = path if isinstance(path, Place) else place_of(path)
    with place.open() as blob:
        start = blob.read(0, _USUAL_HEADER)
        # Values stay unread if they can, as reading all of a zip member raises any damage to them.
        if start[6:10] != b"\x01\x00" + (_USUAL_HEADER - 10).to_bytes(2, "little"):
            start = blob.read(0, 12 + _MAX_HEADER)
        return parse_header(start, place.name)


def parse_header(start: bytes, name: str) -> Header:
    """The header at the start of a file; `name` is for errors."""
    if not start.startswith(MAGIC) or len(start) < 10:
        raise MalformedError(f"{name} is not a .npy file, or is truncated: it lacks NumPy's signature.")
    if start[6] not in (1, 2, 3):
        raise MalformedError(f"{name} claims .npy version {start[6]}.{start[7]}; ooc reads versions 1 to 3.")
    first = 10 if start[6] == 1 else 12
    length = int.from_bytes(start[8:first], "little")
    if length > _MAX_HEADER:
        raise MalformedError(f"{name} claims a header of {length} bytes; the limit is {_MAX_HEADER}.")
    if first + length > len(start):
        raise MalformedError(f"{name} is truncated inside its header. Copy or write the file again.")
    try:
        # Python 2 wrote long integers with a suffix.
        fields = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", start[first : first + length].decode("latin1")))
        shape, fortran, descr = fields["shape"], fields["fortran_order"], fields["descr"]
        # NumPy saves bfloat16 as two opaque bytes with a byte order, which true opaque data never has.
        dtype = BFLOAT16 if descr == "<V2" else np.lib.format.descr_to_dtype(descr)
        if not isinstance(fortran, bool):
            raise ValueError(f"fortran_order is {fortran!r}")
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise MalformedError(f"{name} has a malformed .npy header ({error!r}).") from None
    checked_dtype(dtype, name)
    return Header(checked_shape(shape, dtype.itemsize, name), dtype, fortran, first + length)


def npy_reader(path: str | os.PathLike[str] | Place) -> FlatReader:
    place = path if isinstance(path, Place) else place_of(path)
    version = place.version()
    if isinstance(place, LocalPlace):
        # A version taken in the middle of a table's flush would stay valid if its writer were killed.
        redo_log.recover(place.address)
        while version != (version := place.version()):
            redo_log.recover(place.address)
    header = read_header(place)
    return FlatReader(place, version, header.offset, header.shape, header.dtype, fortran=header.fortran_order)
