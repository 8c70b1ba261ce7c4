"""Zarr v2 and v3 arrays, with or without shards."""

import contextlib
import hashlib
import math
import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box, Shape, ceil_div, chunks_in, position_in
from ooc.blocks.formats.zarr.facts import DISOWN, own_facts
from ooc.blocks.formats.zarr.metadata import Document, Spec, find_document, parse_spec
from ooc.blocks.formats.zarr.shards import ABSENT
from ooc.blocks.io.blobs import REQUESTS_AT_ONCE, Blob
from ooc.blocks.io.checksums import CHECKSUM_BYTES, checksum_bytes
from ooc.blocks.io.limits import MalformedError
from ooc.blocks.io.places import LocalPlace, Place, changed_error, place_of
from ooc.blocks.io.remote import Remote
from ooc.blocks.io.strided import PIECE, c_strides, read_box, read_box_and_checksum, view_of
from ooc.blocks.reader import Layout, Reader
from ooc.errors import CorruptDataError

# Up to this size, an uncompressed chunk that is not a local file comes in one request, as the waits for
# several parts would take longer than the bytes that they leave out.
_ONE_REQUEST_BYTES = 2**25
# The record of checked chunks grows by this many bits at a time, so a few reads of a vast array need little.
_PAGE_BITS = 4096
# Chunks share this many locks. A prime, so that the chunks of a column do not all get the same.
_TURNS = 61
MISSING_ADVICE = (
    "ooc wrote every chunk, so restore what is missing or store the array again. Writing fill values through "
    "zarr also deletes chunks, and copying or resizing can leave them out: to read absent chunks as the fill "
    f"value, {DISOWN}."
)
_SAVE_ADVICE = (
    "It belongs to a tree that ooc.save has overwritten. Carry on with the arrays that ooc.save returns: "
    "`state, loss = ooc.save(path, step(state, x, y), overwrite=True)`."
)

Part = tuple[Shape, Box, Box]


class ZarrReader(Reader):
    """`document` is the metadata as found in the store; None for a store still being written.

    `dtype`, if given, is another meaning for the same bits.
    """

    def __init__(
        self, place: Place, spec: Spec, document: Document | None, dtype: np.dtype | None = None
    ) -> None:
        self.place, self.spec, self.name = place, spec, place.name
        self.dtype = spec.dtype if dtype is None else dtype
        self._version = document and document.version
        pipeline, axes = spec.pipeline, tuple(range(len(spec.shape)))
        self.transposed = len(axes) > 1 and pipeline.order == axes[::-1]
        step = -1 if self.transposed else 1
        self.shape, self.chunk = spec.shape[::step], spec.chunks[::step]
        self._permuted = pipeline.order != axes
        self._strides = c_strides(pipeline.shape, self.dtype.itemsize)
        self._grid = tuple(map(ceil_div, spec.shape, spec.chunks))
        self._local = isinstance(place, LocalPlace)
        self._in_place = pipeline.raw and (self._local or pipeline.nbytes > _ONE_REQUEST_BYTES)
        if not self._in_place:
            self._spare = pipeline.workspace
        elif not self._local:
            self._spare = _ONE_REQUEST_BYTES
        elif pipeline.steps:
            self._spare = min(max(pipeline.nbytes // 32, 128), pipeline.nbytes, PIECE)
        else:
            self._spare = 0
        index = 2 * spec.sharding.index.nbytes if spec.sharding else 0
        checked = self._in_place and bool(pipeline.steps)
        self.layout = Layout(
            self.chunk, not self._in_place, self._spare + index, place.latency, checked=checked
        )
        self._meaning = hashlib.sha256(repr((spec, self.dtype)).encode()).hexdigest()
        self.token = repr((place.address, spec.write_id or self._version, self._meaning))
        # Pages of a bitmap of the chunks whose checksum has passed.
        self._checked: dict[int, bytearray] = {}
        self._turns: dict[int, threading.Lock] = {}
        # Stands for the time between two calls of `check`.
        self._job = object()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_checked": {}, "_turns": {}}

    def read(self, box: Box, out: np.ndarray) -> None:
        out = out.view(self.spec.dtype)
        if self.transposed:
            box, out = box[::-1], out.T
        try:
            if self.spec.sharding is None:
                self._read_chunks(box, out)
            else:
                for index, in_shard, in_box in chunks_in(box, self.spec.sharding.shape):
                    self._read_shard(index, in_shard, view_of(out, in_box))
        except OSError:
            self.check()
            raise

    def check(self) -> None:
        self._checked, self._turns, self._job = {}, {}, object()
        if self._version is None:
            return
        try:
            document = find_document(self.place)
            if document is None:
                raise changed_error(self.name, gone=True, advice=self._advice()) from None
            same = self._describes_me(document)
        except (ValueError, TypeError):
            same = False
        if not same:
            raise changed_error(self.name, advice=self._advice()) from None

    def _describes_me(self, document: Document) -> bool:
        now, then = parse_spec(document.fields, self.name), self.spec
        # The id names a version of ooc's own stores, so that a new attribute does not make them stale.
        same_version = now.write_id == then.write_id if then.write_id else document.version == self._version
        identity = operator.attrgetter("shape", "dtype", "layout_checksum")
        return same_version and identity(now) == identity(then)

    def fingerprint(self) -> str | None:
        return self.place.fingerprint(self._meaning, folder=True)

    def paths(self) -> tuple[str, ...]:
        return self.place.paths()

    def _advice(self) -> str:
        place = self.place
        while self.spec.write_id and (parent := place.parent()).address != place.address:
            place = parent
            with contextlib.suppress(OSError):
                document = find_document(place)
                if document and "tree" in own_facts(document.fields):
                    return _SAVE_ADVICE
        return ""

    def _each(self, action: Callable[[Part], None], parts: Iterable[Part], out: np.ndarray) -> None:
        """Requests overlap as far as their buffers together stay within the size of `out`."""
        threads = min(1 + out.nbytes // self._spare, REQUESTS_AT_ONCE) if self.place.latency else 1
        if threads == 1:
            for part in parts:
                action(part)
            return
        with ThreadPoolExecutor(threads) as pool:
            for _ in pool.map(action, parts):
                pass

    def _read_chunks(self, box: Box, out: np.ndarray) -> None:
        spec = self.spec
        if self._local and 2**12 <= spec.pipeline.nbytes <= 2**21 and out.nbytes > spec.pipeline.nbytes:
            # From a cold cache, each small file would otherwise wait for the disk in turn. Below a page the
            # hint costs as much as the read, and the system reads ahead in a large file by itself.
            self.place.announce(spec.key(index) for index, _, _ in chunks_in(box, spec.chunks))

        def read_chunk(part: Part) -> None:
            index, in_chunk, in_box = part
            file, target = self.place.child(spec.key(index)), view_of(out, in_box)
            try:
                with file.open() as blob:
                    self._read_stored(blob, None, index, in_chunk, target, f"Chunk {file.name}")
            except FileNotFoundError:
                self._absent(f"Chunk {file.name}", [index], target)
            except (IsADirectoryError, NotADirectoryError):
                raise CorruptDataError(f"Chunk {file.name} is damaged: it is not a file.") from None

        self._each(read_chunk, chunks_in(box, spec.chunks), out)

    def _read_shard(self, shard: Shape, box: Box, out: np.ndarray) -> None:
        spec, file = self.spec, self.place.child(self.spec.key(shard))
        assert spec.sharding is not None
        first = [
            i * n for i, n in zip(shard, map(operator.floordiv, spec.file_shape, spec.chunks), strict=True)
        ]

        def in_array(inner: Shape) -> Shape:
            return tuple(map(operator.add, first, inner))

        with contextlib.ExitStack() as stack:
            try:
                blob = stack.enter_context(file.open())
                extents = spec.sharding.kept_index(blob, self._job)
            except FileNotFoundError:
                chunks = (in_array(inner) for inner, _, _ in chunks_in(box, spec.chunks))
                self._absent(f"Shard {file.name}", chunks, out)
                return
            size = blob.size

            def read_chunk(part: Part) -> None:
                inner, in_chunk, in_box = part
                name, target = f"Chunk {inner} of shard {file.name}", view_of(out, in_box)
                offset, length = extents[inner].tolist()
                if offset == length == ABSENT:
                    self._absent(name, [in_array(inner)], target)
                elif offset + length > size or length > spec.pipeline.max_stored:
                    raise CorruptDataError(
                        f"{name} is damaged: the shard is truncated or its index is wrong."
                    )
                else:
                    self._read_stored(blob, (offset, length), in_array(inner), in_chunk, target, name)

            self._each(read_chunk, chunks_in(box, spec.chunks), out)

    def _absent(self, name: str, chunks: Iterable[Shape], out: np.ndarray) -> None:
        """Fill `out`, which lies in `chunks`, unless one of those has been lost."""
        if self.spec.written is not None and any(map(self.spec.must_exist, chunks)):
            raise CorruptDataError(f"{name} is missing. {MISSING_ADVICE}") from None
        out[...] = np.frombuffer(self.spec.fill, self.spec.dtype).reshape(())

    def _read_stored(
        self, blob: Blob, extent: tuple[int, int] | None, index: Shape, box: Box, out: np.ndarray, name: str
    ) -> None:
        """Read `box` of the chunk at `extent` (offset, length), or of the one that is the whole file."""
        pipeline = self.spec.pipeline
        if self._permuted:
            box, out = tuple(box[axis] for axis in pipeline.order), out.transpose(pipeline.order)
        if not self._in_place:
            if extent is None:
                data = blob.read_all(pipeline.max_stored)
            else:
                data = np.empty(extent[1], np.uint8)
                blob.read_into(extent[0], data)
            direct = out.shape == pipeline.shape and out.flags.c_contiguous and pipeline.dtype.isnative
            try:
                values = pipeline.decode(data, name, out if direct else None)
            except CorruptDataError:
                # Some uploaders label a gzip chunk Content-Encoding: gzip, and it then arrives decompressed.
                if not (blob.decompressed and pipeline.steps and pipeline.steps[0][0] in ("gzip", "zlib")):
                    raise
                values = replace(pipeline, steps=pipeline.steps[1:]).decode(data, name)
            if values is not out:
                out[...] = values[box]
            return
        offset, length = extent or (0, blob.size)
        if length != pipeline.max_stored:
            fault = "truncated" if length < pipeline.max_stored else "damaged"
            raise CorruptDataError(f"{name} is {fault}: it has {length} bytes, not {pipeline.max_stored}.")
        if not (pipeline.steps and self._read_checked(blob, offset, index, box, out, name)):
            read_box(blob, offset, self._strides, box, out, self._spare)
        if not pipeline.dtype.isnative:
            out.byteswap(inplace=True)

    def _read_checked(
        self, blob: Blob, offset: int, index: Shape, box: Box, out: np.ndarray, name: str
    ) -> bool:
        """Read `box` and check all of its chunk. False, with nothing read, for a part of a checked chunk."""
        spec, pipeline, checked = self.spec, self.spec.pipeline, self._checked
        page, bit = divmod(number := position_in(self._grid, index), _PAGE_BITS)
        sides = (min(c, n - i * c) for i, c, n in zip(index, spec.chunks, spec.shape, strict=True))
        is_whole = out.size == math.prod(sides)
        # Threads that want parts of one chunk take turns, so that only the first reads all of it.
        turn = self._turns.setdefault(number % _TURNS, threading.Lock())
        with contextlib.nullcontext() if is_whole else turn:
            if not is_whole and page in checked and checked[page][bit // 8] >> bit % 8 & 1:
                return False
            found = read_box_and_checksum(blob, offset, pipeline.shape, box, out, self._spare)
            if checksum_bytes(found) != blob.read(offset + pipeline.nbytes, CHECKSUM_BYTES):
                raise CorruptDataError(f"{name} is damaged: its CRC32C checksum does not match.")
            # Threads that race here can only lose a mark, and so check a chunk again.
            checked.setdefault(page, bytearray(_PAGE_BITS // 8))[bit // 8] |= 1 << bit % 8
        return True


def zarr_reader(
    location: str | os.PathLike[str] | Remote,
    metadata: Mapping[str, Any],
    storage_options: Mapping[str, Any] | None = None,
) -> ZarrReader:
    """The array that `metadata` describes, whether or not its zarr.json has been written yet."""
    place = place_of(location, storage_options)
    spec = parse_spec(metadata, place.name)
    try:
        document = find_document(place)
    except MalformedError:
        document = None
    published = document is not None and own_facts(document.fields).get("id") == spec.write_id
    return ZarrReader(place, spec, document if published else None)
