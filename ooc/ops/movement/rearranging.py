"""Roll, repeat and pad arrays, and take their diagonals and triangles, with no long index arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from ooc import graph
from ooc.blocks.generated import RunReader
from ooc.graph import Node
from ooc.ops.core import Operand, as_integers, as_node, as_shape, cast
from ooc.ops.elementwise import ufunc, where
from ooc.ops.movement import shapes
from ooc.ops.movement.joining import join
from ooc.ops.movement.shapes import Axes, along
from ooc.ops.reductions import functions as reductions


def roll(x: Operand, /, shift: Axes, axis: Axes | None = None) -> Node:
    """`x` shifted along `axis`, or as if flat, with the elements that leave at one end back at the other."""
    x = as_node(x)
    if axis is None:
        return graph.reshape(roll(shapes.ravel(x), shift, 0), x.shape)
    shifts, axes = as_integers(shift), normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    total = [0] * x.ndim
    for i, own in np.broadcast(np.arange(len(shifts)), np.array(axes, int)):
        total[own] += shifts[i]
    for i, size in enumerate(x.shape):
        if size and (cut := -total[i] % size):
            x = join([along(x, i, slice(cut, None)), along(x, i, slice(cut))], i, x.dtype)
    return x


def _repeated(x: Node, count: int, axis: int, copies_at: int) -> Node:
    """`x` with copies along a new axis `copies_at`, which is then merged with its neighbour `axis`."""
    places = [i + (i >= copies_at) for i in range(x.ndim)]
    copies = graph.view(x, places, [*x.shape[:copies_at], count, *x.shape[copies_at:]])
    return graph.reshape(copies, [size * count if i == axis else size for i, size in enumerate(x.shape)])


def repeat_each(x: Node, count: int, axis: int) -> Node:
    return _repeated(x, count, axis, axis + 1)


def repeat(x: Operand, repeats: Any, /, axis: int | None = None) -> Node:
    """`x` with each element along `axis` repeated: all equally often, or each by its own count."""
    x = as_node(x)
    if axis is None or x.ndim == 0:
        x = shapes.ravel(x)
    axis, counts = normalize_axis_index(axis or 0, x.ndim), np.asarray(repeats)
    if counts.size and counts.dtype.kind not in "biu":
        raise TypeError(f"The counts of repeat must be integers, not {counts.dtype}.")
    if counts.ndim > 1 or counts.size not in (1, x.shape[axis]):
        raise ValueError(f"repeat got counts of shape {counts.shape} for an axis of size {x.shape[axis]}.")
    if (counts < 0).any():
        raise ValueError("repeats may not contain negative values.")
    if counts.size == 1:
        return repeat_each(x, int(counts.item()), axis)
    return graph.gather(x, graph.source(RunReader(counts.astype(np.int64))), axis)


def tile(x: Operand, reps: Axes, /) -> Node:
    """Copies of `x` side by side, `reps` of them along each of the last axes."""
    counts = as_shape(reps)
    x = shapes.with_rank(x, len(counts))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, count, axis, axis)
    return x


def pad(x: Operand, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Node:
    """`x` extended along each axis, by the mode "constant", "edge", "reflect", "symmetric" or "wrap"."""
    x = as_node(x)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f'ooc pads by "constant", "edge", "reflect", "symmetric" or "wrap", not {mode!r}.')
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(x.ndim)]
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("pad_width can't contain negative values")
    values = np.broadcast_to(np.asarray(constant_values), (x.ndim, 2))
    for axis, (before, after) in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        if not before and not after:
            continue
        if mode == "constant":
            # NumPy refuses an integer that the type cannot hold, where a cast would wrap it round.
            given = [np.asarray(v, x.dtype) if type(v) is int else v for v in values[axis].tolist()]
            ends = [cast(as_node(value), x.dtype) for value in given]
        elif x.shape[axis] == 0:
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant'")
        elif mode == "edge":
            ends = [along(x, axis, slice(1)), along(x, axis, slice(-1, None))]
        else:
            size = x.shape[axis]
            ends = [_periodic(x, axis, mode, -before, before), _periodic(x, axis, mode, size, after)]
        first, last = (
            graph.broadcast(end, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
            for end, width in zip(ends, (before, after), strict=True)
        )
        x = join([first, x, last], axis, x.dtype)
    return x


def _periodic(x: Node, axis: int, mode: str, start: int, count: int) -> Node:
    """`count` elements, from `start` on, of the endless continuation of `x`."""
    back = {"wrap": slice(0), "symmetric": slice(None, None, -1), "reflect": slice(-2, 0, -1)}[mode]
    halves, size = [x, along(x, axis, back)], x.shape[axis]
    period = size + halves[1].shape[axis]
    start %= period
    half, offset = (halves[0], start) if start < size else (halves[1], start - size)
    if offset + count <= half.shape[axis]:
        return along(half, axis, slice(offset, offset + count))
    periods = _repeated(join(halves, axis, x.dtype), (start + count) // period + 1, axis, axis)
    return along(periods, axis, slice(start, start + count))


def rot90(x: Operand, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Node:
    """`x` turned `k` times by a right angle, from the first of `axes` towards the second."""
    x = as_node(x)
    first, second = normalize_axis_tuple(axes, x.ndim, "axes")
    for _ in range(k % 4):
        x = shapes.swapaxes(shapes.flip(x, second), first, second)
    return x


def diagonal(x: Operand, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """The elements at `i` along `axis1` and `i + offset` along `axis2`, as a new last axis."""
    x, offset = as_node(x), operator.index(offset)
    if x.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    x = shapes.moveaxis(x, (axis1, axis2), (-2, -1))
    rows, columns = range(x.shape[-2])[max(-offset, 0) :], range(x.shape[-1])[max(offset, 0) :]
    size = min(len(rows), len(columns))
    square = graph.sliced(x, [*map(range, x.shape[:-2]), rows[:size], columns[:size]])
    return along(graph.reshape(square, [*x.shape[:-2], size * size]), x.ndim - 2, slice(None, None, size + 1))


def diag(x: Operand, /, k: int = 0) -> Node:
    """The diagonal `k` of a matrix, or the matrix that has a vector there and zeros elsewhere."""
    x = as_node(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    by_column = join([max(k, 0), x, max(-k, 0)], 0, x.dtype)
    return where(
        diagonal_mask(np.equal, by_column.size, by_column.size, k), by_column, graph.constant(0, x.dtype)
    )


def trace(
    x: Operand, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Node:
    """The sum along a diagonal."""
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype)


def _on_or_below(x: Node, k: int) -> Node:
    if x.ndim == 0:
        raise TypeError("A triangle needs an array of at least one dimension.")
    return diagonal_mask(np.less_equal, x.shape[-2:][0], x.shape[-1], k)


def tril(x: Operand, /, k: int = 0) -> Node:
    """`x` with zeros above the diagonal `k` of its last two axes."""
    x = as_node(x)
    return where(_on_or_below(x, k), x, graph.constant(0, x.dtype))


def triu(x: Operand, /, k: int = 0) -> Node:
    """`x` with zeros below the diagonal `k` of its last two axes."""
    x = as_node(x)
    return where(_on_or_below(x, operator.index(k) - 1), graph.constant(0, x.dtype), x)


def diagonal_mask(compare: np.ufunc, rows: int, columns: int, k: int) -> Node:
    """A boolean matrix of `compare(column - row, k)`."""
    shape = as_shape((rows, columns))
    offset = ufunc(np.subtract, graph.iota(shape, 1), graph.iota(shape, 0))
    return ufunc(compare, offset, operator.index(k))
