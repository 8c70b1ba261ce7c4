"""NumPy's .npz archives, compressed or not."""

import dataclasses
import math
import zipfile

from ooc.blocks.formats.collection import Collection, inside, sparse_error
from ooc.blocks.formats.npy import npy_reader
from ooc.blocks.io.zip import ZipPlace
from ooc.blocks.reader import Reader

# What scipy.sparse.save_npz writes, besides "format", "shape" and "data".
_SPARSE_PARTS = {"indptr", "row", "coords", "offsets"}


def npz_collection(root: ZipPlace) -> Collection:
    names = [name.removesuffix(".npy") for name in root.archive.members if name.endswith(".npy")]
    sparse = {"format", "shape", "data"} <= set(names) and not _SPARSE_PARTS.isdisjoint(names)

    def keys(group: str) -> list[str]:
        if sparse:
            raise sparse_error(root.name)
        return inside(names, group)

    def member(key: str) -> Reader | None:
        key = key if key in names else key.removesuffix(".npy")
        if key not in names:
            return None
        place = root.child(f"{key}.npy")
        reader = npy_reader(place)
        if reader.offset + math.prod(reader.shape) * reader.dtype.itemsize != place.member.size:
            # No read would reach the member's end, and it may be damage that made the shape too small.
            with place.open() as blob:
                blob.verify()
        if place.member.method != zipfile.ZIP_STORED and len(reader.shape) > 1 and all(reader.shape):
            # Reaching part of a row means inflating all of it.
            reader.layout = dataclasses.replace(reader.layout, chunk=(1, *reader.shape[1:]), indivisible=True)
        return reader

    return Collection(root.name, keys, member)
