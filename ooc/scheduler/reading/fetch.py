"""Read any selection of sources and the moves above them into a host buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.blocks.memory import CheckedIotaReader
from ooc.graph import Concat, Gather, Node, Reshape, Slice, Source, View
from ooc.scheduler.reading.selecting import SMALL_BUFFER, Index, along, as_array, is_run, read_selection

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
    inner = grid(node.operands[0])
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
    values = values.reshape([out.shape[axis] for axis in places]).transpose(np.argsort(places))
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
        done = 0
        for start in starts.tolist():
            for box in _boxes_of_run(start, start + length, old):
                shape = tuple(map(len, box))
                piece = flat[along(axis, slice(done, done := done + math.prod(shape)))]
                fetch(
                    x, [*before, *box, *after], piece.reshape((*out.shape[:axis], *shape, *out.shape[stop:]))
                )
    else:
        positions = np.add.outer(starts, np.arange(length)).ravel()
        if len(old) == 1:
            fetch(x, [*before, positions, *after], flat)
        else:
            _from_points(x, before, np.unravel_index(positions, old), after, flat)
    if is_copy:
        out[...] = flat.reshape(out.shape)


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
    """Read scattered points, as small grids that hold them and stay within one chunk."""
    axis, count = len(before), len(points[0])
    chunks = grid(x)[axis : axis + len(points)]
    owner = np.zeros(count, np.int64)
    for line, chunk, size in zip(points, chunks, x.shape[axis:], strict=False):
        owner = owner * (size // chunk + 1) + line // chunk
    batches = [members[np.argsort(points[0][members], kind="stable")] for members in _groups(owner)]
    while batches:
        members = batches.pop()
        distinct = [np.unique(line[members], return_inverse=True) for line in points]
        if math.prod(len(values) for values, _ in distinct) > max(count, SMALL_BUFFER * count // out.nbytes):
            batches += np.array_split(members, 2)
            continue
        block = fetched(x, [*before, *(values for values, _ in distinct), *after])
        key: tuple = (*[slice(None)] * axis, *(inverse for _, inverse in distinct))
        out[along(axis, members)] = block[key]
