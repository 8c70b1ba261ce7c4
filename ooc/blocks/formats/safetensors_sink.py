"""Write a safetensors file: where each tensor goes, and the sink that fills its stretch."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.formats.flat_sink import FlatSink
from ooc.blocks.formats.safetensors import DTYPES, METADATA_KEY
from ooc.blocks.io.limits import MalformedError, parse_json
from ooc.blocks.io.places import LocalPlace
from ooc.blocks.reader import Reader

_LABELS = {dtype.name: label for label, dtype in DTYPES.items()}
# The header is padded so that the values begin at a multiple of this.
_ALIGNMENT = 64


class TensorLayout(NamedTuple):
    header: bytes
    # Where each tensor begins, from the start of the file.
    offsets: dict[str, int]
    size: int


def lay_out(tensors: Mapping[str, tuple[Shape, np.dtype]], notes: str | None) -> TensorLayout:
    """The file for tensors of these shapes and types. `notes` come back as those of the `ModelFile`."""
    # Transformers refuses a file whose metadata names no framework. With "pt" it takes axes as they are.
    fields: dict[str, object] = {METADATA_KEY: {"format": "pt"} | ({"ooc": notes} if notes else {})}
    starts, end = {}, 0
    # The format allows no gaps, so only with the widest types first is each tensor aligned to its own.
    for name, (shape, dtype) in sorted(tensors.items(), key=lambda item: -item[1][1].itemsize):
        if name == METADATA_KEY:
            raise ValueError(f"A safetensors file keeps the name {name!r} for itself. Rename that leaf.")
        if dtype.name not in _LABELS:
            raise TypeError(
                f"The tensor {name!r} has dtype {dtype}, which a safetensors file cannot hold. "
                "Convert it with astype, or save to a .zarr path."
            )
        starts[name], end = end, end + math.prod(shape) * dtype.itemsize
        fields[name] = {"dtype": _LABELS[dtype.name], "shape": shape, "data_offsets": [starts[name], end]}
    try:
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        parse_json(text, "The header")
    except (UnicodeEncodeError, MalformedError):
        raise ValueError(
            "The tensors' names are too many, too long or not valid Unicode for a safetensors header. "
            "Rename them, or save to several files."
        ) from None
    header = len(text).to_bytes(8, "little") + text
    return TensorLayout(header, {name: len(header) + at for name, at in starts.items()}, len(header) + end)


class TensorSink(FlatSink):
    """One tensor of a file that its target prepares."""

    def create(self) -> None:
        pass

    def reader(self) -> Reader:
        place = LocalPlace(self.path)
        stored = self.dtype if np.little_endian else self.dtype.newbyteorder("<")
        return _FinishedTensor(place, place.version(), self.offset, self.shape, stored)


class _FinishedTensor(FlatReader):
    def check(self) -> None:
        """The file changes as the other tensors are written, and its writer holds the lock."""
