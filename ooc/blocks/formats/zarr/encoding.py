"""The bytes of an array in ooc's Zarr format: its metadata, and each chunk or shard."""

import itertools
import json
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from ooc.blocks.boxes import Shape, box_at, ceil_div, chunks_in, whole_box
from ooc.blocks.formats.zarr.compressors import encoder

FORMAT = 1
METADATA = "zarr.json"
# Data goes out in pieces that stay in cache between copying, checksumming and writing. The checksum
# holds the GIL, for 0.1 ms a piece.
PIECE = 2**20
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
_ABSENT = 2**64 - 1
# The CRC32C of any bytes followed by their own.
_RESIDUE = 0x48674BC7
# Blosc and LZ4 count bytes in 32 bits.
_LARGEST_COMPRESSED = 2**31 - 2**25
_LARGEST_SHARD_INDEX = 2**20
_INNER_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Encoding:
    shape: Shape
    dtype: np.dtype
    chunks: Shape
    shards: Shape | None = None
    compressor: Mapping[str, Any] | None = None
    # Zarr's `chunk_key_encoding`: its name and separator.
    naming: tuple[str, str] = ("default", "/")

    @property
    def unit(self) -> Shape:
        """What one file holds."""
        return self.shards or self.chunks

    @property
    def grid(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.unit))

    @property
    def files(self) -> int:
        return math.prod(self.grid)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        """The size of all files before compression, with padding, checksums and indexes."""
        chunks = math.prod(map(ceil_div, self.shape, self.chunks))
        return chunks * (self.chunk_bytes + 4) + (self.files * self._index_bytes if self.shards else 0)

    @property
    def _chunks_in_shard(self) -> Shape:
        return tuple(map(operator.floordiv, self.unit, self.chunks))

    @property
    def _index_bytes(self) -> int:
        return 16 * math.prod(self._chunks_in_shard) + 4

    def key(self, index: Shape) -> str:
        name, separator = self.naming
        return separator.join(map(str, ("c", *index) if name == "default" else index or (0,)))

    def all_keys(self) -> Iterator[str]:
        return (self.key(self.index_of(number)) for number in range(self.files))

    def number_of(self, index: Shape) -> int:
        number = 0
        for position, count in zip(index, self.grid, strict=True):
            number = number * count + position
        return number

    def index_of(self, number: int) -> Shape:
        index = []
        for count in reversed(self.grid):
            number, position = divmod(number, count)
            index.append(position)
        return tuple(reversed(index))

    def metadata(self, write_id: str) -> dict[str, Any]:
        codecs: list[Any] = [_BYTES, *([self.compressor] if self.compressor else []), _CRC32C]
        if self.shards:
            inner = {"chunk_shape": list(self.chunks), "codecs": codecs}
            index = {"index_codecs": [_BYTES, _CRC32C], "index_location": "end"}
            codecs = [{"name": "sharding_indexed", "configuration": inner | index}]
        fills = {"b": False, "i": 0, "u": 0, "c": [0.0, 0.0]}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.unit)}},
            "chunk_key_encoding": {"name": self.naming[0], "configuration": {"separator": self.naming[1]}},
            "fill_value": fills.get(self.dtype.kind, 0.0),
            "codecs": codecs,
            "attributes": {"ooc": {"format": FORMAT, "id": write_id, "complete": True}},
        }

    def units(self, origin: Shape, block: np.ndarray) -> Iterator[tuple[Shape, np.ndarray]]:
        """The index of each unit in `block`, with its values."""
        box = box_at(origin, block.shape)
        for side, unit, size in zip(box, self.unit, self.shape, strict=True):
            if side.start % unit or side.stop > size or (side.stop % unit and side.stop != size):
                raise ValueError(f"The box {box} does not cover whole units of {self.unit} in {self.shape}.")
        for index, _, in_block in chunks_in(box, self.unit):
            yield index, block[in_block] if in_block else block

    def encode(self, values: np.ndarray) -> Iterator[Any]:
        """One unit's file, as buffers of bytes that are each valid until the next. The last is a checksum."""
        if not self.shards:
            yield from self._encode_chunk(values)
            return
        index = np.full((*self._chunks_in_shard, 2), _ABSENT, "<u8")
        end = 0
        for position, _, part in chunks_in(whole_box(values.shape), self.chunks):
            start = end
            for piece in self._encode_chunk(values[part]):
                end += len(piece)
                yield piece
            index[position] = start, end - start
        yield from _with_checksum([as_bytes(index)])

    def _encode_chunk(self, values: np.ndarray) -> Iterator[Any]:
        if not self.compressor:
            return _with_checksum(padded_pieces(values, self.chunks, self.dtype))
        (whole,) = padded_pieces(values, self.chunks, self.dtype, self.chunk_bytes)
        return _with_checksum([np.frombuffer(encoder(self.compressor)(whole), np.uint8)])

    def is_intact(self, path: str) -> bool:
        """Whether every checksum in a unit's file holds."""
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, 2)
            if not self.shards:
                return checksum_of(file, [(0, size)]) == _RESIDUE
            start = size - self._index_bytes
            if start < 0 or checksum_of(file, [(start, self._index_bytes)]) != _RESIDUE:
                return False
            file.seek(start)
            index = np.frombuffer(file.read(self._index_bytes - 4), "<u8").reshape(-1, 2)
            return all(checksum_of(file, [(int(a), int(n))]) == _RESIDUE for a, n in index if a != _ABSENT)


def group_metadata(write_id: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    ours = {"format": FORMAT, "id": write_id, **facts}
    return {"zarr_format": 3, "node_type": "group", "attributes": {"ooc": ours}}


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, allow_nan=False).encode() + b"\n"


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The elements in C order as a vector of bytes; a view if they are contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(data: np.ndarray, value: int = 0) -> int:
    for start in range(0, data.size, PIECE):
        value = google_crc32c.extend(value, data[start : start + PIECE])
    return value


def checksum_of(file: Any, spans: Iterable[tuple[int, int]]) -> int | None:
    """The CRC32C of the spans (offset, length) of a file; None if it ends before they do."""
    value = 0
    for offset, length in spans:
        file.seek(offset)
        while length:
            if not (piece := file.read(min(length, PIECE))):
                return None
            value, length = google_crc32c.extend(value, piece), length - len(piece)
    return value


def _with_checksum(pieces: Iterable[np.ndarray]) -> Iterator[Any]:
    value = 0
    for piece in pieces:
        value = checksum(piece, value)
        yield piece
    yield value.to_bytes(4, "little")


def padded_pieces(
    values: np.ndarray, shape: Shape, dtype: np.dtype, limit: int = PIECE
) -> Iterator[np.ndarray]:
    """The little-endian bytes of `values`, padded with zeros to `shape`, at most `limit` at a time."""
    dtype = dtype if np.little_endian else dtype.newbyteorder("<")
    if values.shape == shape and values.dtype == dtype and values.flags.c_contiguous:
        data = as_bytes(values)
        yield from (data[start : start + limit] for start in range(0, data.size, limit))
        return
    if not shape:
        values, shape = values.reshape(1), (1,)
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) * dtype.itemsize <= limit)
    rows = min(shape[axis], limit // (math.prod(shape[axis + 1 :]) * dtype.itemsize))
    staging = np.empty((*[1] * axis, rows, *shape[axis + 1 :]), dtype)
    for *outer, row in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        real = values[(*(slice(i, i + 1) for i in outer), slice(row, row + rows))]
        piece = staging[(*[slice(None)] * axis, slice(shape[axis] - row))]
        if real.shape != piece.shape:
            as_bytes(piece)[...] = 0
        piece[whole_box(real.shape)] = real
        yield as_bytes(piece)


def checked_grid(
    shape: Shape, dtype: np.dtype, chunks: Any, shards: Any, compressed: bool
) -> tuple[Shape | None, Shape | None]:
    """`chunks=` and `shards=` as shapes. Chunks stay None only if both are, for the planner to choose."""
    inner, outer = _sides(chunks, shape, "chunks"), _sides(shards, shape, "shards")
    if outer is not None and inner is None:
        sides = list(outer)
        while math.prod(sides) * dtype.itemsize > _INNER_CHUNK_BYTES and (
            even := [n for n in sides if n % 2 == 0]
        ):
            sides[sides.index(max(even))] //= 2
        inner = tuple(sides)
    if outer is not None and inner is not None:
        if any(map(operator.mod, outer, inner)):
            raise ValueError(f"shards={outer} must be a multiple of chunks={inner} along every axis.")
        if (count := math.prod(map(operator.floordiv, outer, inner))) > _LARGEST_SHARD_INDEX:
            raise ValueError(
                f"shards={outer} would hold {count:,} chunks of {inner} each, and the limit is "
                f"{_LARGEST_SHARD_INDEX:,}. Pass larger chunks or smaller shards."
            )
    if compressed and inner and math.prod(inner) * dtype.itemsize > _LARGEST_COMPRESSED:
        raise ValueError(f"chunks={inner} are over 2GB each, too large to compress. Pass smaller chunks.")
    return inner, outer or None


def _sides(given: Any, shape: Shape, name: str) -> Shape | None:
    if given is None or (isinstance(given, str) and given == "auto" and name == "chunks"):
        return None
    advice = f"Pass one positive integer, or one for each axis of the shape {shape}; -1 means the whole axis."
    sides = list(given) if np.iterable(given) and not isinstance(given, str) else [given] * max(len(shape), 1)
    if not all(side is None or (isinstance(side, int | np.integer) and side is not True) for side in sides):
        raise TypeError(f"{name}={given!r} is not a shape. {advice}")
    if (np.iterable(given) and len(sides) != len(shape)) or not all(n in (None, -1) or n > 0 for n in sides):
        raise ValueError(f"{name}={given!r} does not fit the array. {advice}")
    return tuple(max(size, 1) if n in (None, -1) else int(n) for n, size in zip(sides, shape, strict=False))
