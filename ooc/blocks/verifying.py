"""Read everything at a path, and report all the damage at once."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box, Shape, box_at, box_shape, chunks_in, whole_box
from ooc.blocks.formats.collection import Collection
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.formats.registry import recognise
from ooc.blocks.formats.zarr.facts import members_of, saved_tree
from ooc.blocks.formats.zarr.metadata import find_document
from ooc.blocks.formats.zarr.reader import MISSING_ADVICE, ZarrReader
from ooc.blocks.io.places import REQUESTS_AT_ONCE, Place
from ooc.blocks.io.strided import slab_shape
from ooc.blocks.opening import locate, select
from ooc.blocks.reader import Reader
from ooc.errors import CorruptDataError

_SLAB = 2**23
_MEMORY = 2**27


def verify(
    path: str | os.PathLike[str], *, key: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Read every chunk at `path`, and raise `CorruptDataError` listing all the bad ones.

    In a group or an archive it reads every numeric array, or just the one that `key` names. Only damage
    that the format can show is found: a `.npy` file, for one, has a length but no checksum.
    """
    place = locate(path, key, storage_options)
    found = recognise(place)
    if isinstance(found, Collection) and not (key and found.member(key)):
        faults = [*_collection_faults(found, key), *([] if key else _lost_leaves(place, found))]
    else:
        faults = list(_faults(select(found, key)))
    if faults:
        lines = list(dict.fromkeys(fault.removesuffix(MISSING_ADVICE).strip() for fault in faults))
        advice = [MISSING_ADVICE] if any(fault.endswith(MISSING_ADVICE) for fault in faults) else []
        heading = f"{place.name} is damaged in {len(lines)} place{'s' * (len(lines) > 1)}:"
        raise CorruptDataError("\n".join([heading, *(f"  {line}" for line in lines), *advice]))


def _collection_faults(collection: Collection, group: str | None) -> Iterator[str]:
    keys = list(collection.keys((group or "").strip("/")))
    if group and not keys:
        collection.select(group)
    for key in keys:
        try:
            reader = collection.select(key)
        except CorruptDataError as error:
            yield str(error)
        except TypeError:
            # Text and the like, which no job can read either.
            continue
        else:
            yield from _faults(reader)


def _lost_leaves(place: Place, collection: Collection) -> Iterator[str]:
    """The arrays that a tree written by `save` names, and that are gone."""
    document = find_document(place)
    if document is not None and (facts := saved_tree(document.fields)):
        for key in sorted(members_of(facts["tree"]).difference(collection.keys(""))):
            yield f"The array {place.child(key).name} is missing."


def _faults(reader: Reader) -> Iterator[str]:
    reader.check()
    if isinstance(reader, FlatReader):
        try:
            with reader.place.open() as blob:
                blob.verify()
        except CorruptDataError as error:
            yield str(error)
            return
    step = reader.chunk or slab_shape(reader.shape, _SLAB // reader.dtype.itemsize)
    if isinstance(reader, ZarrReader) and reader.spec.sharding:
        step = reader.spec.sharding.shape[:: -1 if reader.transposed else 1]
    boxes = (box for _, _, box in chunks_in(whole_box(reader.shape), step))
    threads = REQUESTS_AT_ONCE if reader.layout.latency else min(os.cpu_count() or 1, 4)
    with ThreadPoolExecutor(max(min(threads, _MEMORY // (_SLAB + reader.layout.workspace)), 1)) as pool:
        while batch := list(itertools.islice(boxes, 256)):
            for faults in pool.map(lambda box: _box_faults(reader, box), batch):
                yield from faults
    reader.check()


def _box_faults(reader: Reader, box: Box) -> list[str]:
    """`box` is a shard, a chunk, or a slab of an array that has neither."""
    shape, count = box_shape(box), _SLAB // reader.dtype.itemsize
    chunk = reader.chunk or shape
    several = any(side > size for side, size in zip(shape, chunk, strict=True))
    if math.prod(shape) <= count:
        try:
            reader.read(box, np.empty(shape, reader.dtype))
            return []
        except CorruptDataError as error:
            if not several:
                return [str(error)]
    if several:
        parts = _parts(box, chunk)
    elif reader.layout.indivisible:
        # Any one element has the whole chunk decoded.
        parts = iter([box_at([side.start for side in box], [1] * len(box))])
    else:
        parts = _parts(box, slab_shape(shape, count))
    return list(dict.fromkeys(fault for part in parts for fault in _box_faults(reader, part)))


def _parts(box: Box, piece: Shape) -> Iterator[Box]:
    for _, _, part in chunks_in(whole_box(box_shape(box)), piece):
        yield box_at([a.start + b.start for a, b in zip(box, part, strict=True)], box_shape(part))
