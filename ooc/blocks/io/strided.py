"""Move elements between strided arrays and the uncompressed blocks of a file, with few copies."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box, Shape, box_shape, chunks_in, whole_box
from ooc.blocks.io.blobs import Blob
from ooc.blocks.io.checksums import crc32c

# Small enough to stay in the processor's cache between reading, checksumming and copying.
PIECE = 2**19
# The same for writing, where a call to the system costs more.
_WRITTEN_PIECE = 2**20
# Shorter rows are quicker to copy from a buffer than to hand to the system one by one.
_LONG_ROW = 4096
# A box with so few rows and bytes is read row by row, however short its gaps. That takes little time, and
# a job in small tiles then reads no more than it needs.
_FEW_ROWS, _SMALL_BOX = 128, 2**16


def c_strides(shape: Sequence[int], itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def view_of(array: np.ndarray, box: Box) -> np.ndarray:
    """`array[box]`, which for no axes at all would be a scalar rather than a view."""
    return array[box] if box else array


def reads_through_gaps(rows: float, nbytes: Any, max_gap: int) -> Any:
    """Whether a box of that many rows and bytes is read with its short gaps. Over a network any is."""
    return (rows > _FEW_ROWS or max_gap > Blob.max_gap) | (nbytes >= _SMALL_BOX)


def read_box(blob: Blob, offset: int, strides: Shape, box: Box, out: np.ndarray, spare: int = 0) -> None:
    """Copy the bytes of `box` from the block whose first element is at `offset`.

    It allocates no more than the larger of `spare` and the size of `out`.
    """
    offset += sum(side.start * stride for side, stride in zip(box, strides, strict=True))
    axes = []
    for axis, stride in enumerate(strides):
        if stride < 0:
            offset += stride * (out.shape[axis] - 1)
            out = np.flip(out, axis)
        if out.shape[axis] > 1:
            axes.append(axis)
    order = sorted(range(len(axes)), key=lambda i: -abs(strides[axes[i]]))
    steps = tuple(abs(strides[axes[i]]) for i in order)
    room = max(spare, min(out.nbytes, max(PIECE, 16 * blob.max_gap)))
    _fill(blob, offset, steps, out.squeeze().transpose(order), room)


def _fill(blob: Blob, offset: int, strides: Shape, out: np.ndarray, room: int) -> None:
    """As `read_box`, with strides that descend and are not negative."""
    span = row_span = out.itemsize
    gaps = []
    for size, stride in zip(out.shape[::-1], strides[::-1], strict=True):
        gaps.append(stride - span)
        row_span, span = span, span + (size - 1) * stride
    if not any(gaps) and out.flags.c_contiguous:
        blob.read_into(offset, out)
        return
    stride, near = strides[0], max(gaps) <= blob.max_gap
    if near and min(gaps) >= 0 and any(gaps):
        runs = math.prod(out.shape[: out.ndim - next(i for i, gap in enumerate(gaps) if gap)])
        near = reads_through_gaps(runs, out.nbytes, blob.max_gap)
    rows_per_read = min(len(out), (room - row_span) // max(stride, 1) + 1)
    if not any(gaps[:-1]) and out[:1].flags.c_contiguous and gaps[-1] >= 0:
        scatter = gaps[-1] == 0 and row_span >= _LONG_ROW >= blob.max_gap
        if scatter or not near or rows_per_read < 2:
            blob.read_rows(offset, stride, out)
            return
    if near and rows_per_read >= 1:
        buffer = np.empty((rows_per_read - 1) * stride + row_span, np.uint8)
        for first in range(0, len(out), rows_per_read):
            rows = out[first : first + rows_per_read]
            blob.read_into(offset + first * stride, buffer[: (len(rows) - 1) * stride + row_span])
            rows[...] = np.ndarray(rows.shape, out.dtype, buffer, strides=strides)
        return
    for index in range(len(out)):
        _fill(blob, offset + index * stride, strides[1:], out[index, ...], room)


def read_box_and_checksum(
    blob: Blob, offset: int, shape: Shape, box: Box, out: np.ndarray, spare: int
) -> int:
    """Copy `box` while passing once over the whole C-order block; returns the block's CRC32C."""
    room = max(spare, min(out.nbytes, max(PIECE, 16 * blob.max_gap)))
    # A block that lands whole in its destination needs no buffer, and the disk prefers one large request.
    in_place = out.shape == shape and out.flags.c_contiguous
    if in_place or math.prod(shape) * out.itemsize <= room:
        block = out if in_place else np.empty(shape, out.dtype)
        blob.read_into(offset, block)
        if not in_place:
            out[...] = block[box]
        return crc32c(as_bytes(block))
    slab, buffer, checksum = slab_shape(shape, room // out.itemsize), None, 0
    for _, _, place in chunks_in(whole_box(shape), slab):
        overlap = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(place, box, strict=True)]
        target = None
        if all(low < high for low, high in overlap):
            target = view_of(out, _relative(overlap, box))
        sides = box_shape(place)
        if target is not None and target.shape == sides and target.flags.c_contiguous:
            piece = target
        else:
            if buffer is None:
                buffer = np.empty(math.prod(slab), out.dtype)
            piece = buffer[: math.prod(sides)].reshape(sides)
        blob.read_into(offset, piece)
        offset += piece.nbytes
        checksum = crc32c(piece.reshape(-1).view(np.uint8), checksum)
        if target is not None and target is not piece:
            target[...] = piece[_relative(overlap, place)]
    return checksum


def slab_shape(shape: Shape, count: int) -> Shape:
    """The largest box of at most `count` elements that is one run of a C-order block."""
    sides = []
    for size in shape[::-1]:
        sides.append(max(min(size, count), 1))
        count //= max(size, 1)
    return tuple(sides[::-1])


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The elements in C order as a vector of bytes; a view if they are contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def padded_pieces(
    values: np.ndarray, shape: Shape, dtype: np.dtype, limit: int = _WRITTEN_PIECE
) -> Iterator[np.ndarray]:
    """The little-endian bytes of `values`, padded with zeros to `shape`, at most `limit` at a time."""
    dtype = dtype if np.little_endian else dtype.newbyteorder("<")
    if (
        values.shape == shape
        and values.dtype == dtype
        and (values.flags.c_contiguous or values.nbytes <= limit)
    ):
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


def _relative(overlap: list[tuple[int, int]], box: Box) -> Box:
    return tuple(slice(low - s.start, high - s.start) for (low, high), s in zip(overlap, box, strict=True))
