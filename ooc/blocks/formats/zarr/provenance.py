"""In an array that ooc wrote, tell damage to the metadata from the work of other libraries.

Those keep the attribute "ooc" when they annotate, resize or copy a store. The evidence is in the two
checksums under that attribute, the order of the metadata's fields, and the chunk files:

    layout  shape and type  the store is
    same    same            as written, annotated, or copied as it is
    same    other shape     resized, if the chunk files show it
    other   any             copied into another layout, if another library wrote it and its chunks fit

Everything else is an error, which names the innocent cause too if one is possible.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box, Shape, box_at, box_shape, ceil_div
from ooc.blocks.formats.zarr.facts import DISOWN, array_checksum, check_format, own_facts, unpack_chunk_set
from ooc.blocks.formats.zarr.metadata import Document, Spec, chunk_key, parse_spec
from ooc.blocks.formats.zarr.reader import ZarrReader
from ooc.blocks.io.places import Place
from ooc.blocks.io.strided import slab_shape
from ooc.errors import CorruptDataError

# How many files are looked for along one edge of an array. Each may be a request to a server.
_PROBES = 32
# Opening has no budget, so it decodes no chunk that takes more than this, and reads few values.
_LARGEST_DECODED = 2**26
_SAMPLED_VALUES = 2**16
_OWN_NAMINGS = (("default", "/"), ("v2", "/"))


def checked_spec(place: Place, document: Document) -> Spec:
    facts = own_facts(document.fields)
    check_format(facts, place.name)
    # zarr-python begins with "shape", and TensorStore sorts the fields.
    rewritten = next(iter(document.fields), None) != "zarr_format"
    try:
        spec = parse_spec(document.fields, place.name)
    except (ValueError, TypeError) as error:
        # A type or a codec that ooc cannot read is not one that it wrote.
        if "checksum" in facts and not rewritten and not isinstance(error, CorruptDataError):
            raise CorruptDataError(f"The metadata of {place.name} is damaged. {error}") from None
        raise
    if "checksum" in facts:
        spec = _checked(place, spec, facts, rewritten)
    elif rewritten and "crc32c" not in dict(spec.pipeline.steps):
        # Early stores have no checksum here, but ooc never wrote a chunk without one.
        spec = _disowned(spec)
    return spec


def _checked(place: Place, spec: Spec, facts: Mapping[str, Any], rewritten: bool) -> Spec:
    if facts.get("layout_checksum", spec.layout_checksum) != spec.layout_checksum:
        if rewritten and _chunks_fit(place, _disowned(spec)):
            return _disowned(spec)
        raise _doubt(place, "its chunks, codecs or fill value are not those that ooc wrote", "changed them")
    if facts["checksum"] != array_checksum(facts, spec.dtype.name):
        raise _doubt(place, "its data type or ooc's attribute fails the checksum", "changed the type")
    written = tuple(facts["shape"])
    # Only another library leaves out chunks of zeros, so where none has been, each absence is a loss.
    zeros = unpack_chunk_set(facts["zero_chunks"]) if rewritten and "zero_chunks" in facts else b""
    spec = replace(spec, written=written, zero_chunks=zeros)
    changed = [axis for axis, size in enumerate(written) if size != spec.shape[axis]]
    if not all(_was_resized(place, spec, written, axis) for axis in changed):
        raise _doubt(place, f"its shape is {spec.shape}, and ooc wrote {written}", "resized it")
    return spec


def _disowned(spec: Spec) -> Spec:
    return replace(spec, write_id=None, written=None)


def _doubt(place: Place, finding: str, innocent: str) -> CorruptDataError:
    return CorruptDataError(
        f"The metadata of {place.name} has changed: {finding}. Either zarr.json is damaged, or another "
        f"library has {innocent}, and the chunk files do not show which. If it is damaged, restore it or "
        f"store the array again. To read the store as it now stands, {DISOWN}."
    )


def _chunks_fit(place: Place, spec: Spec) -> bool:
    """Whether the first file is as `spec` says, as in a copy, rather than as ooc left it."""
    origin = (0,) * len(spec.shape)
    if not _exists(place, spec.key(origin)):
        return not any(_exists(place, chunk_key(naming, origin)) for naming in _OWN_NAMINGS)
    try:
        _sample(place, spec, box_at(origin, [min(size, 1) for size in spec.shape]))
    except CorruptDataError:
        return False
    return True


def _was_resized(place: Place, spec: Spec, written: Shape, axis: int) -> bool:
    """Whether the files show that `axis` was given its new length on purpose.

    Shrinking deletes the files beyond the new edge, and appending stores values beyond the old one. An
    altered digit does neither, but nor does a resize that stays within the last chunk and writes nothing.
    """
    side = spec.file_shape[axis]
    old, new = ceil_div(written[axis], side), ceil_div(spec.shape[axis], side)

    def has_files(position: int) -> bool:
        return any(_exists(place, key) for key in _keys_across(spec, axis, position))

    if has_files(new):
        return False
    if spec.shape[axis] < written[axis]:
        return new < old and not has_files(old - 1)
    if new > old and (has_files(old) or has_files(new - 1)):
        return True
    # ooc padded the last chunk with zeros, so any other value there was appended.
    sides = list(map(min, spec.shape, spec.file_shape))
    sides[axis] = min(spec.shape[axis], old * side) - written[axis]
    origin = [written[axis] if other == axis else 0 for other in range(len(sides))]
    box = box_at(origin, slab_shape(tuple(sides), _SAMPLED_VALUES))
    return all(sides) and bool(_sample(place, _disowned(spec), box).any())


def _keys_across(spec: Spec, axis: int, position: int) -> Iterator[str]:
    """The first few files whose index along `axis` is `position`."""
    counts = map(ceil_div, spec.shape, spec.file_shape)
    ranges = [range(max(min(count, _PROBES), 1)) for count in counts]
    ranges[axis] = range(position, position + 1)
    return map(spec.key, itertools.islice(itertools.product(*ranges), _PROBES))


def _exists(place: Place, key: str) -> bool:
    try:
        place.child(key).version()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _sample(place: Place, spec: Spec, box: Box) -> np.ndarray:
    reader, values = ZarrReader(place, spec, None), np.zeros(box_shape(box), spec.dtype)
    if math.prod(values.shape) and reader.layout.workspace <= _LARGEST_DECODED:
        reader.read(*((box[::-1], values.T) if reader.transposed else (box, values)))
    return values
