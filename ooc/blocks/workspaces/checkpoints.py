"""The file that holds a checkpoint: a line with a checksum, a line of JSON, and then raw arrays."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from ooc.blocks.dtypes import SUPPORTED
from ooc.blocks.io import durable
from ooc.blocks.io.checksums import crc32c
from ooc.blocks.io.strided import as_bytes
from ooc.errors import CorruptDataError

_LONGEST_HEADER = 2**26
DTYPES = {dtype.name: dtype for dtype in SUPPORTED}


def _first_line(header: bytes) -> bytes:
    return b"ooc checkpoint 1 %08x\n" % zlib.crc32(header)


def write_checkpoint(path: str, facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Replace the file in one durable step."""
    data = [as_bytes(array) for array in arrays.values()]
    listing = [
        [name, array.dtype.name, array.shape, crc32c(raw)]
        for (name, array), raw in zip(arrays.items(), data, strict=True)
    ]
    header = json.dumps({**facts, "arrays": listing}).encode() + b"\n"
    partial = f"{path}.partial"
    try:
        durable.write_file(partial, _first_line(header) + header, *data)
        durable.sync_path(partial)
    except OSError:
        durable.remove(partial)
        raise
    os.rename(partial, path)
    durable.sync_path(os.path.dirname(path))


def read_facts(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        return _header(file)


def read_arrays(path: str) -> dict[str, np.ndarray]:
    arrays = {}
    with open(path, "rb") as file:
        for name, type_name, shape, expected in _header(file)["arrays"]:
            dtype = DTYPES[type_name]
            if math.prod(shape) * dtype.itemsize > os.fstat(file.fileno()).st_size - file.tell():
                raise CorruptDataError("its checkpoint is cut short")
            arrays[name] = np.empty(shape, dtype)
            raw = as_bytes(arrays[name])
            if file.readinto(raw.data) != raw.size or crc32c(raw) != expected:
                raise CorruptDataError("its checkpoint is damaged")
    return arrays


def _header(file: BinaryIO) -> dict[str, Any]:
    first, header = file.readline(64), file.readline(_LONGEST_HEADER)
    if first != _first_line(header):
        raise CorruptDataError("its checkpoint is damaged, or was written by another version of ooc")
    return dict(json.loads(header))
