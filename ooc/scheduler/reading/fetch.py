"""Read any selection of sources and the moves above them into a host buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ooc import graph
from ooc.blocks.boxes import Shape, ceil_div
from ooc.blocks.io.strided import c_strides
from ooc.blocks.memory import CheckedIotaReader, MemoryReader
from ooc.graph import Concat, Gather, Node, Reshape, Slice, Source, View
from ooc.scheduler.reading.points import boxes_round
from ooc.scheduler.reading.selecting import (
    SMALL_BUFFER,
    Index,
    along,
    as_array,
    gap_bytes,
    is_run,
    read_selection,
)

# Shorter runs of a reshape are located by their positions, all at once.
SHORT_RUN = 2048


def fetch(node: Node, index: Sequence[Index], out: np.ndarray) -> None:
    if out.size == 0:
        return
    if isinstance(node, Source):
        read_selection(node.reader, list(index), out)
    elif isinstance(node, Slice):
        inner = [
            graph.subrange(r, i) if isinstance(i, range) else r.start + i * r.step
            for r, i in zip(node.ranges, index, strict=True)
        ]
        fetch(node.operands[0], inner, out)
    elif isinstance(node, View):
        _from_view(node, index, out)
    elif isinstance(node, Gather):
        fetch(node.operands[0], _with(index, node.axis, checked_positions(node, index[node.axis])), out)
    elif isinstance(node, Concat):
        _from_concat(node, index, out)
    else:
        assert isinstance(node, Reshape)
        _from_reshape(node, index, out)


def fetched(node: Node, index: Sequence[Index]) -> np.ndarray:
    out = np.empty(tuple(map(len, index)), node.dtype)
    fetch(node, index, out)
    return out


def grid(node: Node) -> Shape:
    """For each axis, the length that reads should be multiples of."""
    if isinstance(node, Source):
        return node.reader.layout.chunk
    # The constants that pad an array say nothing about its chunks.
    parts = (x for x in node.operands if not isinstance(node, Concat) or graph.unview(x)[0].ndim)
    inner = grid(next(parts, node.operands[0]))
    if isinstance(node, Slice):
        return tuple(max(chunk // abs(r.step), 1) for chunk, r in zip(inner, node.ranges, strict=True))
    if isinstance(node, View):
        return tuple(
            inner[node.axes.index(a)] if a in node.axes else size for a, size in enumerate(node.shape)
        )
    if isinstance(node, Reshape):
        regrouped = node.shape[node.axis : node.axis + node.produced]
        return (*inner[: node.axis], *regrouped, *inner[node.axis + node.consumed :])
    return inner


def strides(node: Node) -> Shape:
    """For each axis, about how many bytes lie between neighbours where they are stored."""
    if isinstance(node, Source | Reshape):
        return c_strides(grid(node), node.dtype.itemsize)
    inner = strides(node.operands[0])
    if isinstance(node, Slice):
        return tuple(stride * abs(r.step) for stride, r in zip(inner, node.ranges, strict=True))
    if isinstance(node, View):
        return tuple(inner[node.axes.index(a)] if a in node.axes else 0 for a in range(node.ndim))
    return inner


def _with(index: Sequence[Index], axis: int, positions: Index) -> list[Index]:
    return [*index[:axis], positions, *index[axis + 1 :]]


def checked_positions(node: Gather, wanted: Index) -> np.ndarray:
    positions = fetched(node.operands[1], [wanted])
    length = node.operands[0].shape[node.axis]
    for extreme in (int(positions.min()), int(positions.max())):
        if not -length <= extreme < length:
            table = node.operands[0]
            if isinstance(table, Source) and isinstance(table.reader, CheckedIotaReader):
                raise ValueError(table.reader.complaint)
            raise IndexError(f"Index {extreme} is out of bounds for an axis of size {length}.")
    positions = positions.astype(np.int64, copy=False)
    positions[positions < 0] += length
    return positions


def _from_view(node: View, index: Sequence[Index], out: np.ndarray) -> None:
    values = fetched(node.operands[0], [range(1) if axis is None else index[axis] for axis in node.axes])
    places = [axis for axis in node.axes if axis is not None]
    values = values.reshape([out.shape[axis] for axis in places]).transpose(np.argsort(places).tolist())
    out[...] = values.reshape([size if axis in places else 1 for axis, size in enumerate(out.shape)])


def _from_concat(node: Concat, index: Sequence[Index], out: np.ndarray) -> None:
    axis, wanted = node.axis, index[node.axis]
    starts = np.cumsum([0, *(part.shape[axis] for part in node.operands)])
    pieces: list[tuple[int, Index, slice | np.ndarray]] = []
    if is_run(wanted):
        low, high = wanted[0], wanted[-1] + 1
        for i in range(np.searchsorted(starts, low, "right") - 1, np.searchsorted(starts, high)):
            start = int(starts[i])
            a, b = max(low, start), min(high, int(starts[i + 1]))
            pieces.append((i, range(a - start, b - start), slice(a - low, b - low)))
    else:
        positions = as_array(wanted)
        owners = np.searchsorted(starts, positions, "right") - 1
        for members in _groups(owners):
            i = owners[members[0]]
            adjacent = members[-1] - members[0] + 1 == len(members)
            pieces.append(
                (
                    i,
                    positions[members] - starts[i],
                    slice(members[0], members[-1] + 1) if adjacent else members,
                )
            )
    for i, own, place in pieces:
        part = node.operands[i]
        if part.dtype == out.dtype and isinstance(place, slice):
            fetch(part, _with(index, axis, own), out[along(axis, place)])
        else:
            out[along(axis, place)] = fetched(part, _with(index, axis, own))


def _groups(keys: np.ndarray) -> list[np.ndarray]:
    """The ascending positions of each distinct key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _from_reshape(node: Reshape, index: Sequence[Index], out: np.ndarray) -> None:
    x, axis, stop = node.operands[0], node.axis, node.axis + node.produced
    before, regrouped, after = index[:axis], index[axis:stop], index[stop:]
    new, old = node.shape[axis:stop], x.shape[axis : axis + node.consumed]
    flat_shape = (*out.shape[:axis], math.prod(out.shape[axis:stop]), *out.shape[stop:])
    try:
        flat, is_copy = out.reshape(flat_shape, copy=False), False
    except ValueError:
        flat, is_copy = np.empty(flat_shape, out.dtype), True

    # The selection is runs of `length` consecutive elements, one for each position of `leading` axes.
    leading, length, offset = len(regrouped), 1, 0
    while leading and is_run(regrouped[leading - 1]) and length == math.prod(new[leading:]):
        leading -= 1
        offset, length = regrouped[leading][0] * length, len(regrouped[leading]) * length
    starts = np.full(1, offset)
    for i in range(leading):
        starts = np.add.outer(starts, as_array(regrouped[i]) * math.prod(new[i + 1 :])).ravel()

    if len(starts) == 1 or (length > 1 and out.size // len(starts) >= SHORT_RUN):
        decoded = any(reader.layout.indivisible for reader in graph.readers([x]))
        unit = run_unit(old, strides(x)[axis : axis + node.consumed], decoded, length)
        for i, start in enumerate(starts.tolist()):
            piece = flat[along(axis, slice(i * length, (i + 1) * length))]
            low, high = start // unit * unit, ceil_div(start + length, unit) * unit
            if high - low == length:
                _from_run(x, before, range(low, high), after, piece)
            else:
                wider = np.empty((*out.shape[:axis], high - low, *out.shape[stop:]), out.dtype)
                _from_run(x, before, range(low, high), after, wider)
                piece[...] = wider[along(axis, slice(start - low, start - low + length))]
    else:
        positions = np.add.outer(starts, np.arange(length)).ravel()
        if len(old) == 1:
            fetch(x, [*before, positions, *after], flat)
        else:
            _from_points(x, before, np.unravel_index(positions, old), after, flat)
    if is_copy:
        out[...] = flat.reshape(out.shape)


def run_unit(shape: Shape, steps: Shape, decoded: bool, length: int) -> int:
    """A run of `length` elements of `shape`, in C order, is widened to whole multiples of this.

    A part of a row at either end would be a box of its own. That costs as much as all the whole rows if it
    decodes their chunks again, or if the rows are stored as columns.
    """
    if not decoded and list(steps) == sorted(steps, reverse=True):
        return 1
    return next(n for axis in range(len(shape) + 1) if (n := math.prod(shape[axis + 1 :])) <= length)


def _from_run(x: Node, before: Sequence[Index], run: range, after: Sequence[Index], out: np.ndarray) -> None:
    """Read consecutive elements of the flattened axes between `before` and `after`."""
    axis, done = len(before), 0
    for box in _boxes_of_run(run.start, run.stop, x.shape[axis : x.ndim - len(after)]):
        shape = tuple(map(len, box))
        piece = out[along(axis, slice(done, done := done + math.prod(shape)))]
        fetch(x, [*before, *box, *after], piece.reshape((*out.shape[:axis], *shape, *out.shape[axis + 1 :])))


def _boxes_of_run(start: int, stop: int, shape: Shape) -> Iterator[list[range]]:
    """The boxes that make up the elements from `start` to `stop` in C order."""
    while start < stop:
        axis = next(
            a
            for a in range(len(shape))
            if (n := math.prod(shape[a + 1 :])) <= stop - start and start % n == 0
        )
        stride = math.prod(shape[axis + 1 :])
        corner = [start // math.prod(shape[a + 1 :]) % shape[a] for a in range(axis + 1)]
        count = min((stop - start) // stride, shape[axis] - corner[axis])
        fixed = [range(i, i + 1) for i in corner[:axis]]
        yield [*fixed, range(corner[axis], corner[axis] + count), *map(range, shape[axis + 1 :])]
        start += count * stride


def _from_points(
    x: Node, before: Sequence[Index], points: Sequence[np.ndarray], after: Sequence[Index], out: np.ndarray
) -> None:
    """Read scattered points of the axes between `before` and `after`."""
    if isinstance(x, Source) and isinstance(x.reader, MemoryReader) and not before and not after:
        out[...] = x.reader.array[tuple(points)]
        return
    axis, layouts = len(before), [reader.layout for reader in graph.readers([x])]
    own, chunk = slice(axis, axis + len(points)), grid(x)
    room, gap = max(out.nbytes, SMALL_BUFFER), float(gap_bytes(any(layout.latency for layout in layouts)))
    if any(layout.indivisible for layout in layouts):
        room, gap = max(room, math.prod(chunk) * x.dtype.itemsize), math.inf
    most = max(room * len(points[0]) // out.nbytes, 1)
    for members, box in boxes_round(points, chunk[own], strides(x)[own], gap, most):
        block = fetched(x, [*before, *box, *after])
        inside = (line[members] - side.start for line, side in zip(points, box, strict=True))
        key: tuple = (*[slice(None)] * axis, *inside)
        out[along(axis, members)] = block[key]
