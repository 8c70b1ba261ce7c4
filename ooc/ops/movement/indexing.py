"""Select elements by a subscript or by positions."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ooc import graph
from ooc.graph import Node
from ooc.ops import elementwise
from ooc.ops.core import Operand, as_node, cast
from ooc.ops.movement import lane_lookup, shapes
from ooc.ops.movement.subscripts import Indices, Key, as_indices, checked_copy, parse


def select(x: Node, key: Key) -> Node:
    """`x[key]`, for a key without masks."""
    picked = key.picked_shape()
    shape = key.result_shape(picked)
    picks = [] if 0 in picked else key.independent_picks()
    if 0 in shape:
        return graph.empty(shape, x.dtype)
    x = graph.sliced(x, key.ranges)
    labels: list[Hashable] = list(range(x.ndim))
    for pick, varying in picks:
        at = labels.index(pick.axes[0])
        before, after = labels[:at], [label for label in labels[at:] if label not in pick.axes]
        x = graph.transpose(x, map(labels.index, [*before, *pick.axes, *after]))
        outer, inner = x.shape[:at], x.shape[at + len(pick.axes) :]
        x = graph.reshape(x, [*outer, key.length(pick), *inner])
        flat = shapes.ravel(pick.indices) if isinstance(pick.indices, Node) else pick.indices.ravel()
        x = graph.reshape(graph.gather(x, as_node(flat), at), [*outer, *(picked[i] for i in varying), *inner])
        labels = [*before, *(("picked", i) for i in varying), *after]
    order = [*key.kept[: key.at], *(("picked", i) for i in range(len(picked))), *key.kept[key.at :]]
    return graph.view(x, [order.index(label) if label in order else None for label in labels], shape)


def index(x: Node, subscript: Any) -> Node:
    """`x[subscript]`, where no mask is lazy."""

    def refuse(mask: Node) -> Node:
        raise TypeError("A lazy mask has to be located first, which takes a job.")

    return select(x, parse(x.shape, subscript).located(refuse))


def _integers(indices: Operand) -> Indices:
    given = as_indices(indices)
    if given.dtype.kind not in "biu":
        raise TypeError(f"Indices must be integers, not {given.dtype}.")
    if given.dtype == bool:
        return cast(given, np.int64) if isinstance(given, Node) else given.astype(np.int64)
    return given


def take(x: Operand, indices: Operand, /, axis: int | None = None, *, mode: str = "raise") -> Node:
    """The elements at `indices` along `axis`, or in the flattened array.

    `mode` says what an index out of bounds does: "raise", "wrap" or "clip".
    """
    x, positions = as_node(x), _integers(indices)
    if axis is None or x.ndim == 0:
        x = shapes.ravel(x)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'mode must be "raise", "wrap" or "clip", not {mode!r}.')
    if mode != "raise" and (length := x.shape[axis]):
        if not isinstance(positions, Node):
            positions = positions.astype(np.int64)
            positions = np.asarray(positions % length if mode == "wrap" else positions.clip(0, length - 1))
        elif mode == "wrap":
            positions = elementwise.ufunc(np.remainder, cast(positions, np.int64), length)
        else:
            positions = elementwise.clip(positions, 0, length - 1)
    return index(x, (*[slice(None)] * axis, positions))


def _checked(positions: Indices, axis: int, length: int) -> Node:
    """Positions that count from the start. One out of bounds raises now or, if they are lazy, when read."""
    if not isinstance(positions, Node):
        return graph.constant(checked_copy(positions, axis, length))
    if lane_lookup.known_bound(positions) <= length:
        return positions
    return index(graph.iota((length,)), positions)


def take_along_axis(x: Operand, indices: Operand, /, axis: int | None = -1) -> Node:
    """For each lane along `axis`, its elements at the matching lane of `indices`."""
    x, positions = shapes.ravel(x) if axis is None else as_node(x), as_indices(indices)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if positions.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if positions.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    length, count = x.shape[axis], positions.shape[axis]
    others = [(a, b) for i, (a, b) in enumerate(zip(x.shape, positions.shape, strict=True)) if i != axis]
    # With one set of positions for all lanes, this is a gather along one axis.
    if (
        x.size
        and positions.size
        and any(b > 1 for _, b in others)
        and all(a == b or 1 in (a, b) for a, b in others)
    ):
        whole = isinstance(positions, Node) and lane_lookup.sorts_lanes(positions, axis, length)
        if whole or lane_lookup.pays(length, count):
            sides = list(map(max, x.shape, positions.shape))
            x, checked = (
                graph.broadcast(part, (*sides[:axis], part.shape[axis], *sides[axis + 1 :]))
                for part in (x, _checked(positions, axis, length))
            )
            return lane_lookup.look_up(x, checked, axis, whole)
    lanes = [graph.iota(tuple(n if k == i else 1 for k, n in enumerate(x.shape)), i) for i in range(x.ndim)]
    return index(x, (*lanes[:axis], positions, *lanes[axis + 1 :]))
