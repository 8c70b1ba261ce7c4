"""How ooc lays out an array that it writes: which files it has, and the bytes of each."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape, box_at, ceil_div, chunks_in, position_in
from ooc.blocks.formats.zarr import shards as shard_format
from ooc.blocks.formats.zarr.codecs import encode_chunk, written_codecs
from ooc.blocks.formats.zarr.facts import array_checksum, new_facts, pack_chunk_set, tree_checksum
from ooc.blocks.formats.zarr.metadata import array_fields, chunk_key, parse_spec
from ooc.blocks.formats.zarr.shards import ABSENT, Sharding, sharding_settings
from ooc.blocks.io.blobs import Blob
from ooc.blocks.io.checksums import CHECKSUM_BYTES, ends_in_checksum
from ooc.blocks.io.limits import MAX_CHUNK_BYTES
from ooc.blocks.io.places import LocalPlace
from ooc.errors import CorruptDataError
from ooc.units import format_bytes

# Blosc and LZ4 count bytes in 32 bits.
_LARGEST_COMPRESSED = 2**31 - 2**25
# The index of a shard is in memory for each read and write of it, and this many chunks make it 16 MiB.
_LARGEST_SHARD_INDEX = 2**20
# The size that the planner gives chunks when there are no shards.
_INNER_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Encoding:
    """An array's shape and type, with the arguments of `store` that decide its layout."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape
    shards: Shape | None = None
    compressor: Mapping[str, Any] | None = None
    # Zarr's `chunk_key_encoding`: its name and separator.
    naming: tuple[str, str] = ("default", "/")
    dimension_names: tuple[str | None, ...] | None = None

    @property
    def file_shape(self) -> Shape:
        """What one file holds: a shard, or else a chunk."""
        return self.shards or self.chunks

    @functools.cached_property
    def grid(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.file_shape))

    @property
    def files(self) -> int:
        return math.prod(self.grid)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        """The size of all files before compression, with padding, checksums and indexes."""
        chunks = math.prod(self._chunk_grid)
        indexes = self.files * self._sharding.index.max_stored if self._sharding else 0
        return chunks * (self.chunk_bytes + CHECKSUM_BYTES) + indexes

    @property
    def _chunk_grid(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.chunks))

    @functools.cached_property
    def _sharding(self) -> Sharding | None:
        if not self.shards:
            return None
        return Sharding.from_settings(self.shards, self.chunks, sharding_settings(self.chunks, []))

    def key(self, index: Shape) -> str:
        return chunk_key(self.naming, index)

    def all_keys(self) -> Iterator[str]:
        return (self.key(self.index_of(number)) for number in range(self.files))

    def number_of(self, index: Shape) -> int:
        return position_in(self.grid, index)

    def index_of(self, number: int) -> Shape:
        index = []
        for count in reversed(self.grid):
            number, position = divmod(number, count)
            index.append(position)
        return tuple(reversed(index))

    def metadata(self, write_id: str, zero_chunks: Iterable[int] = ()) -> dict[str, Any]:
        """`zero_chunks` are the numbers, in C order, of chunks that are known to hold only zeros."""
        codecs = written_codecs(self.compressor)
        if self.shards:
            codecs = [{"name": shard_format.CODEC, "configuration": sharding_settings(self.chunks, codecs)}]
        fields = array_fields(self.shape, self.dtype, self.file_shape, self.naming, codecs)
        if self.dimension_names is not None:
            fields["dimension_names"] = list(self.dimension_names)
        facts = new_facts(write_id) | {"complete": True, "shape": list(self.shape)}
        if zeros := pack_chunk_set(zero_chunks, math.prod(self._chunk_grid)):
            facts["zero_chunks"] = zeros
        facts["checksum"] = array_checksum(facts, self.dtype.name)
        facts["layout_checksum"] = parse_spec(fields, "A result").layout_checksum
        return fields | {"attributes": {"ooc": facts}}

    def files_in(self, origin: Shape, block: np.ndarray) -> Iterator[tuple[Shape, np.ndarray]]:
        """The index of each file that `block` covers, with its values."""
        box = box_at(origin, block.shape)
        for side, step, size in zip(box, self.file_shape, self.shape, strict=True):
            if side.start % step or side.stop > size or (side.stop % step and side.stop != size):
                raise ValueError(
                    f"The box {box} does not cover whole files of {self.file_shape} in {self.shape}."
                )
        for index, _, in_block in chunks_in(box, self.file_shape):
            yield index, block[in_block] if in_block else block

    def encode(self, values: np.ndarray, zero_checksums: set[bytes] | None = None) -> Iterator[Any]:
        """One file, as buffers of bytes that are each valid until the next. The last is a checksum.

        The checksum of each chunk that holds only zeros is added to `zero_checksums`.
        """

        def encode(chunk: np.ndarray) -> Iterator[Any]:
            for piece in encode_chunk(chunk, self.chunks, self.dtype, self.compressor):
                yield piece
            if zero_checksums is not None and _is_zero(chunk):
                zero_checksums.add(piece)

        return self._sharding.encode(values, encode) if self._sharding else encode(values)

    def zero_chunks_in(self, origin: Shape, block: np.ndarray) -> Iterator[int]:
        """The numbers of the chunks in `block` that hold only zeros."""
        for index, _, in_block in chunks_in(box_at(origin, block.shape), self.chunks):
            if _is_zero(np.asarray(block[in_block], self.dtype)):
                yield position_in(self._chunk_grid, index)

    def _extents(self, blob: Blob) -> Iterator[tuple[Shape, int, int]]:
        """The index within a file of each of its chunks, with the chunk's offset and length."""
        if self._sharding is None:
            yield (0,) * len(self.shape), 0, blob.size
            return
        extents = self._sharding.read_index(blob)
        for inner in np.ndindex(extents.shape[:-1]):
            if extents[inner][0] != ABSENT:
                yield inner, int(extents[inner][0]), int(extents[inner][1])

    def is_intact(self, path: str) -> bool:
        """Whether every checksum in a file holds."""
        with LocalPlace(path).open() as blob, open(path, "rb", buffering=0) as file:
            try:
                return all(ends_in_checksum(file, offset, size) for _, offset, size in self._extents(blob))
            except CorruptDataError:
                return False

    def chunks_ending_in(self, ending: bytes, folder: str, index: Shape) -> Iterator[int]:
        """The numbers of the chunks in the file `index` whose checksum is `ending`."""
        first = tuple(map(operator.floordiv, map(operator.mul, index, self.file_shape), self.chunks))
        with LocalPlace(folder).child(self.key(index)).open() as blob:
            for inner, offset, size in self._extents(blob):
                if blob.read(offset + size - CHECKSUM_BYTES, CHECKSUM_BYTES) == ending:
                    yield position_in(self._chunk_grid, tuple(map(operator.add, first, inner)))


def _is_zero(values: np.ndarray) -> bool:
    """Whether Zarr would take `values` for the fill value. In real numbers, it tells -0.0 from 0.0."""
    bits = values if values.dtype.kind == "c" else values.view(f"u{values.itemsize}")
    # A few values settle it for most chunks, which spares them a pass.
    return not (bits.size and bits.item(0)) and not bits.flat[:64].any() and not bits.any()


def group_metadata(write_id: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    ours = {**new_facts(write_id), **facts}
    ours["checksum"] = tree_checksum(ours)
    return {"zarr_format": 3, "node_type": "group", "attributes": {"ooc": ours}}


def checked_grid(
    shape: Shape, dtype: np.dtype, chunks: Any, shards: Any, compressed: bool
) -> tuple[Shape | None, Shape | None]:
    """`chunks=` and `shards=` as shapes. Chunks stay None only if both are, for the planner to choose."""
    inner, outer = _sides(chunks, shape, "chunks"), _sides(shards, shape, "shards")
    for name, given in (("chunks", inner), ("shards", outer)):
        if given and (size := math.prod(given) * dtype.itemsize) > MAX_CHUNK_BYTES:
            amount = format_bytes(size) if size < 2**63 else f"over 10**{len(str(size)) - 1} bytes"
            raise ValueError(
                f"{name}={given} would take {amount} each, as they are written in full even where they reach "
                f"beyond the array's shape {shape}. Pass smaller {name}; -1 means the whole axis."
            )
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
