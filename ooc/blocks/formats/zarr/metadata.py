"""The metadata of Zarr: find and parse that of v2 and v3, and write that of v3."""

import functools
import json
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ooc.blocks.boxes import Shape, ceil_div, position_in
from ooc.blocks.dtypes import BFLOAT16, SUPPORTED, checked_dtype
from ooc.blocks.formats.zarr import shards
from ooc.blocks.formats.zarr.codecs import Pipeline, named
from ooc.blocks.formats.zarr.compressors import MissingCodecError
from ooc.blocks.formats.zarr.facts import (
    check_format,
    checksum_of,
    in_chunk_set,
    members_of,
    own_facts,
    saved_tree,
)
from ooc.blocks.formats.zarr.shards import Sharding
from ooc.blocks.io.limits import MalformedError, checked_shape, read_json
from ooc.blocks.io.places import Place, Version

METADATA = "zarr.json"
FILENAMES = (METADATA, ".zarray", ".zgroup")
_DEFAULT_SEPARATORS = {"default": "/", "v2": "."}
_MAX_DEPTH = 32
_DTYPES = {dtype.name: dtype for dtype in SUPPORTED}
_ARRAY_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value"),
    *("codecs", "attributes", "dimension_names", "storage_transformers"),
}


class Document(NamedTuple):
    filename: str
    version: Version
    fields: dict[str, Any]

    @property
    def is_group(self) -> bool:
        return self.filename == ".zgroup" or self.fields.get("node_type") == "group"


def chunk_key(naming: tuple[str, str], index: Shape) -> str:
    """The name of a chunk's or shard's file. `naming` is the name and separator of `chunk_key_encoding`."""
    name, separator = naming
    return separator.join(map(str, ("c", *index) if name == "default" else index or (0,)))


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: np.dtype
    # Inner chunks, if there are shards.
    chunks: Shape
    # The bytes of one native element, so that specs with a NaN fill compare equal.
    fill: bytes
    naming: tuple[str, str]
    pipeline: Pipeline
    sharding: Sharding | None
    # The id of the write, if ooc made this store.
    write_id: str | None
    # The shape within which ooc wrote every chunk; None if it did not write the store.
    written: Shape | None
    # A bitmap of those chunks, in C order, that held only zeros and that a copy may therefore lack.
    zero_chunks: bytes = b""

    @property
    def file_shape(self) -> Shape:
        return self.sharding.shape if self.sharding else self.chunks

    @functools.cached_property
    def layout_checksum(self) -> str:
        """Of where each value lies, however the metadata spells that. Stores hold it, so it never changes."""
        index = self.sharding and [self.sharding.index_first, self.sharding.index.outline]
        is_zero_filled = not any(self.fill)
        return checksum_of(
            self.chunks, self.file_shape, self.naming, is_zero_filled, self.pipeline.outline, index
        )

    def key(self, index: Shape) -> str:
        return chunk_key(self.naming, index)

    def must_exist(self, index: Shape) -> bool:
        """Whether the absence of this chunk is damage, rather than a way to store the fill value."""
        if self.written is None:
            return False
        grid = tuple(map(ceil_div, self.written, self.chunks))
        inside = all(map(operator.lt, index, grid))
        return inside and not in_chunk_set(self.zero_chunks, position_in(grid, index))


def find_document(place: Place) -> Document | None:
    for filename in FILENAMES:
        file = place.child(filename)
        try:
            return Document(filename, file.version(), read_json(file))
        except (FileNotFoundError, NotADirectoryError):
            continue
    return None


def attributes(place: Place, document: Document) -> Mapping[str, Any]:
    found = document.fields.get("attributes")
    if document.filename != METADATA:
        try:
            found = read_json(place.child(".zattrs"))
        except FileNotFoundError:
            found = None
    return found if isinstance(found, dict) else {}


def stored_dimension_names(place: Place, document: Document) -> Any:
    """As the metadata gives them, or None. Zarr v2 has no such field, and xarray uses an attribute."""
    if document.filename == METADATA:
        return document.fields.get("dimension_names")
    return attributes(place, document).get("_ARRAY_DIMENSIONS")


def array_keys(group: Place, document: Document, depth: int = 0) -> Iterator[str]:
    """The keys of the arrays in a group, at any depth."""
    folders = group.folders()
    if folders is None:
        facts = saved_tree(document.fields)
        yield from sorted(members_of(facts["tree"])) if facts else _consolidated_keys(group, document)
        return
    for folder in sorted(folders):
        member = group.child(folder)
        try:
            found = find_document(member)
        except MalformedError:
            yield folder
            continue
        if found and not found.is_group:
            yield folder
        elif found and depth < _MAX_DEPTH:
            yield from (f"{folder}/{key}" for key in array_keys(member, found, depth + 1))


def _consolidated_keys(group: Place, document: Document) -> list[str]:
    try:
        if document.filename == METADATA:
            members = document.fields["consolidated_metadata"]["metadata"]
            return sorted(key for key, fields in members.items() if fields["node_type"] == "array")
        members = read_json(group.child(".zmetadata"))["metadata"]
        return sorted(key.removesuffix("/.zarray") for key in members if key.endswith("/.zarray"))
    except (FileNotFoundError, KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{group.name} is a Zarr group whose members its server does not list. Name one with key=."
        ) from None


def array_fields(
    shape: Shape, dtype: np.dtype, file_shape: Shape, naming: tuple[str, str], codecs: list[Any]
) -> dict[str, Any]:
    """The v3 metadata of an array with the fill value 0. `file_shape` is its chunk's, or its shard's."""
    fills = {"b": False, "i": 0, "u": 0, "c": [0.0, 0.0]}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(file_shape)}},
        "chunk_key_encoding": {"name": naming[0], "configuration": {"separator": naming[1]}},
        "fill_value": fills.get(dtype.kind, 0.0),
        "codecs": codecs,
    }


def json_bytes(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, allow_nan=False).encode() + b"\n"


def parse_spec(fields: Mapping[str, Any], name: str) -> Spec:
    check_format(own_facts(fields), name)
    version = fields.get("zarr_format")
    if version not in (2, 3):
        raise MalformedError(f"{name} has zarr_format {version!r}; ooc reads Zarr versions 2 and 3.")
    dtype = _dtype(fields.get("dtype" if version == 2 else "data_type"), version, name)
    native = checked_dtype(dtype, name)
    try:
        shape = checked_shape(fields["shape"], dtype.itemsize, name)
        fill = _fill_value(fields.get("fill_value"), native).tobytes()
        if version == 3:
            return _parse_v3(fields, shape, native, fill, name)
        chunks = _chunk_shape(fields["chunks"], shape, dtype, name)
        separator = _separator(fields.get("dimension_separator") or ".")
        pipeline = Pipeline.from_v2(fields, chunks, dtype)
        return Spec(shape, native, chunks, fill, ("v2", separator), pipeline, None, None, None)
    except MalformedError:
        raise
    except NotImplementedError as error:
        raise ValueError(f"{name} uses {error}, which ooc does not read. Rewrite it without.") from None
    except MissingCodecError as error:
        raise ValueError(
            f"{name} uses the codec {error}, which is not installed. Install and import the package that "
            "provides it, or rewrite the array with another codec."
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise MalformedError(f"{name} has malformed Zarr metadata ({repr(error)[:300]}).") from None


def _parse_v3(fields: Mapping[str, Any], shape: Shape, dtype: np.dtype, fill: bytes, name: str) -> Spec:
    if fields["node_type"] != "array":
        raise ValueError(f"node_type is {fields['node_type']!r}")
    for field, value in fields.items():
        optional = isinstance(value, dict) and value.get("must_understand") is False
        if (field not in _ARRAY_FIELDS and not optional) or (field == "storage_transformers" and value):
            raise NotImplementedError(f"the Zarr extension {field!r}")
    grid, settings = named(fields["chunk_grid"])
    if grid != "regular":
        raise NotImplementedError(f"a {grid!r} chunk grid")
    chunks = _chunk_shape(settings["chunk_shape"], shape, dtype, name)
    encoding, settings = named(fields["chunk_key_encoding"])
    if encoding not in _DEFAULT_SEPARATORS:
        raise NotImplementedError(f"the chunk key encoding {encoding!r}")
    naming = encoding, _separator(settings.get("separator", _DEFAULT_SEPARATORS[encoding]))
    codecs, sharding = fields["codecs"], None
    first, settings = named(codecs[0])
    if first == shards.CODEC and len(codecs) == 1:
        shard, chunks = chunks, _chunk_shape(settings["chunk_shape"], shape, dtype, name)
        codecs, sharding = settings["codecs"], Sharding.from_settings(shard, chunks, settings)
    pipeline = Pipeline.from_v3(codecs, chunks, dtype, fields.get("fill_value"))
    facts = own_facts(fields)
    write_id = str(facts["id"]) if "id" in facts else None
    written = shape if facts.get("complete") else None
    return Spec(shape, dtype, chunks, fill, naming, pipeline, sharding, write_id, written)


def _dtype(given: Any, version: int, name: str) -> np.dtype:
    if given == "bfloat16":
        return BFLOAT16
    if version == 2 and isinstance(given, str | list):
        try:
            return np.dtype(given if isinstance(given, str) else "V1")
        except (TypeError, ValueError, SyntaxError):
            pass
    label = given.get("name") if isinstance(given, dict) else given
    if version == 2 or not isinstance(label, str):
        raise MalformedError(f"{name} has malformed Zarr metadata: its data type is {repr(given)[:100]}.")
    if label in _DTYPES:
        return _DTYPES[label]
    kind = " (text data)" if any(word in label for word in ("string", "utf", "bytes")) else ""
    raise TypeError(
        f"{name} has the data type {label[:100]!r}{kind}, which ooc does not support. It computes with "
        "bool, integers, floats and complex numbers."
    )


def _chunk_shape(sides: Any, shape: Shape, dtype: np.dtype, name: str) -> Shape:
    if len(sides) != len(shape):
        raise ValueError(f"the chunks have {len(sides)} axes and the array has {len(shape)}")
    # Some writers give an empty axis empty chunks.
    sides = [1 if side == size == 0 else side for side, size in zip(sides, shape, strict=True)]
    return checked_shape(sides, dtype.itemsize, name, "chunk shape")


def _separator(given: str) -> str:
    if given not in (".", "/"):
        raise ValueError(f"the chunk key separator is {given!r}")
    return given


def _fill_value(given: Any, dtype: np.dtype) -> np.ndarray:
    if given is None:
        return np.zeros((), dtype)
    if dtype.kind == "c" and isinstance(given, list):
        real, imaginary = (_fill_value(part, np.finfo(dtype).dtype) for part in given)
        return np.stack([real, imaginary]).view(dtype).reshape(())
    if isinstance(given, str) and given.startswith("0x"):
        return np.array(int(given, 16), f"u{dtype.itemsize}").view(dtype)
    if isinstance(given, str):
        given = int(given) if dtype.kind in "iub" else float(given)
    with np.errstate(over="ignore"):
        return np.array(given, dtype).reshape(())
