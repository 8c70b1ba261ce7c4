"""Work out what a NumPy subscript selects, and check it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.graph import Node
from ooc.ops.core import as_node, broadcast_shapes, cast, holds_nodes
from ooc.ops.elementwise import ufunc, where

# Integers or booleans, in memory or lazy.
Indices = np.ndarray | Node


@dataclass(frozen=True)
class Pick:
    """An index array on one axis, a mask on several, or flat positions within several."""

    axes: tuple[int, ...]
    indices: Indices

    @property
    def is_mask(self) -> bool:
        return self.indices.dtype == bool


@dataclass(frozen=True)
class Key:
    shape: Shape
    # For each axis, what slices and integers leave of it.
    ranges: tuple[range, ...]
    picks: tuple[Pick, ...]
    # The result's axes besides those of the index arrays: an axis of the array, or None for a new one.
    kept: tuple[int | None, ...]
    # Where among them the axes of the index arrays stand.
    at: int

    def located(self, locate: Callable[[Node], Indices]) -> Key:
        """The key with flat positions in place of masks. `locate` finds those of a lazy mask."""

        def positions(mask: Indices) -> Indices:
            return locate(mask) if isinstance(mask, Node) else np.flatnonzero(mask)

        picks = [Pick(pick.axes, positions(pick.indices)) if pick.is_mask else pick for pick in self.picks]
        return replace(self, picks=tuple(picks))

    def picked_shape(self) -> Shape:
        """The shape that the index arrays broadcast to."""
        shapes = [pick.indices.shape for pick in self.picks]
        try:
            return broadcast_shapes(*shapes)
        except ValueError:
            raise IndexError(
                f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
            ) from None

    def result_shape(self, picked: Shape) -> Shape:
        sizes = [1 if axis is None else len(self.ranges[axis]) for axis in self.kept]
        return (*sizes[: self.at], *picked, *sizes[self.at :])

    def independent_picks(self) -> list[tuple[Pick, list[int]]]:
        """Checked picks, each with the axes of `picked_shape` that it alone varies along.

        Index arrays as from `numpy.ix_` stay apart. Any others become flat positions in their axes.
        """
        ndim = len(self.picked_shape())
        picks = [Pick(pick.axes, self._checked(pick)) for pick in self.picks if pick.axes]

        def varying(pick: Pick) -> list[int]:
            return [i for i, n in enumerate(pick.indices.shape, ndim - pick.indices.ndim) if n != 1]

        used = [axis for pick in picks for axis in varying(pick)]
        if len(set(used)) < len(used):
            picks = [Pick(sum((pick.axes for pick in picks), ()), self._flattened(picks))]
        return [(pick, varying(pick)) for pick in picks]

    def length(self, pick: Pick) -> int:
        return math.prod(self.shape[axis] for axis in pick.axes)

    def _checked(self, pick: Pick) -> Indices:
        """Lazy indices as they are, and a copy of others, counted from the start."""
        indices, length = pick.indices, self.length(pick)
        if isinstance(indices, Node):
            if length == 0:
                raise IndexError(f"cannot index axis {pick.axes[0]}, which has size 0")
            return indices
        return checked_copy(indices, pick.axes[0], length)

    def _flattened(self, picks: Sequence[Pick]) -> Indices:
        lengths = [self.length(pick) for pick in picks]
        if not any(isinstance(pick.indices, Node) for pick in picks):
            return np.ravel_multi_index([np.asarray(pick.indices) for pick in picks], lengths)
        flat, valid = graph.constant(0), graph.constant(True)
        for pick, length in zip(picks, lengths, strict=True):
            given = as_node(pick.indices)
            for test, bound in ((np.greater_equal, -length), (np.less, length)):
                valid = ufunc(np.logical_and, valid, ufunc(test, given, bound))
            position = ufunc(np.remainder, cast(given, np.int64), length)
            flat = ufunc(np.add, ufunc(np.multiply, flat, length), position)
        # An index beyond its axis must not land in the next row: reading refuses this position.
        return where(valid, flat, math.prod(lengths))


def parse(shape: Shape, subscript: Any) -> Key:
    items = [_item(item) for item in (subscript if isinstance(subscript, tuple) else (subscript,))]
    ellipses, indexed = sum(item is ... for item in items), sum(map(_width, items))
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, but {indexed} were indexed"
        )
    ranges, axis = [range(size) for size in shape], 0
    picks: list[Pick] = []
    kept: list[int | None] = []
    # For each integer or array, its place in the subscript and in the result.
    places: list[tuple[int, int]] = []
    for place, item in enumerate(items if ellipses else [*items, ...]):
        axes = tuple(range(axis, axis + (len(shape) - indexed if item is ... else _width(item))))
        if item is None or item is ...:
            kept += [None] if item is None else axes
        elif isinstance(item, slice):
            ranges[axis] = ranges[axis][item]
            kept.append(axis)
        else:
            places.append((place, len(kept)))
            if isinstance(item, int):
                start = _in_bounds(item, axis, shape[axis])
                ranges[axis] = range(start, start + 1)
            else:
                picks.append(_pick(item, axes, shape))
        axis += len(axes)
    adjacent = places and places[-1][0] - places[0][0] == len(places) - 1
    return Key(shape, tuple(ranges), tuple(picks), tuple(kept), places[0][1] if adjacent else 0)


def as_indices(item: Any) -> Indices:
    """Indices that are at hand as a NumPy array, and stored or lazy ones as a node."""
    at_hand = isinstance(item, np.ndarray | np.generic | jax.Array) or not hasattr(item, "chunks")
    if holds_nodes(item) or not at_hand:
        return as_node(item)
    array = np.asarray(item)
    return array.astype(np.int64) if array.size == 0 and not hasattr(item, "dtype") else array


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    if hasattr(item, "__index__") and not hasattr(item, "shape") and not isinstance(item, bool):
        return operator.index(item)
    indices = as_indices(item)
    if indices.dtype.kind not in "biu":
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid "
            f"indices, not values of type {indices.dtype}"
        )
    return indices


def _width(item: Any) -> int:
    """How many axes the item indexes."""
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray | Node) and item.dtype == bool else 1


def checked_copy(indices: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Indices along an axis of that length, as int64 and counted from the start."""
    for extreme in (indices.min(), indices.max()):
        _in_bounds(int(extreme), axis, length)
    positions = np.array(indices, np.int64, order="C")
    positions[positions < 0] += length
    return positions


def _in_bounds(index: int, axis: int, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
    return index % size


def _pick(indices: Indices, axes: tuple[int, ...], shape: Shape) -> Pick:
    if indices.dtype == bool:
        for axis, size in zip(axes, indices.shape, strict=True):
            if size not in (0, shape[axis]):
                raise IndexError(
                    f"boolean index did not match indexed array along axis {axis}; size of axis is "
                    f"{shape[axis]} but size of corresponding boolean axis is {size}"
                )
        if indices.size == 0:
            return Pick(axes, np.empty(0, np.int64))
    return Pick(axes, indices)
