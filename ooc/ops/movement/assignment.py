"""The array that `x[key] = value` leaves: `where(selected, value spread out to x's shape, x)`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.blocks.generated import SlotReader
from ooc.graph import Node
from ooc.ops.core import Operand, as_node, cast, holds_nodes
from ooc.ops.elementwise import ufunc, where
from ooc.ops.movement import shapes
from ooc.ops.movement.joining import join, within
from ooc.ops.movement.rearranging import repeat_each
from ooc.ops.movement.subscripts import Key


class Selection(NamedTuple):
    """What index arrays or a mask select in some axes of the array."""

    axes: tuple[int, ...]
    # The axes of the index arrays' common shape that run over the selected positions.
    varying: Sequence[int]
    # Whether each position is selected, in the shape of `axes`.
    selected: Node
    # For each position in C order, which value it gets. Unused if all get the same.
    slots: Node | None


def as_value(value: Operand, dtype: np.dtype) -> Node:
    """What is assigned, as a node. An array in memory is copied, as its owner may reuse it."""
    is_plain = type(value) is np.ndarray or isinstance(value, np.generic) or not hasattr(value, "shape")
    if is_plain and not holds_nodes(value):
        return graph.constant(np.array(value, dtype))
    return cast(as_node(value), dtype)


def fits(value: Node, shape: Shape) -> bool:
    """Whether `value` can be assigned to a selection of this shape."""
    padded = (1,) * (value.ndim - len(shape)) + shape
    return all(size in (1, wanted) for size, wanted in zip(value.shape[::-1], padded[::-1], strict=False))


def assign(x: Node, key: Key, value: Node) -> Node:
    """For a key whose index arrays are integers in memory. The last of repeated positions wins."""
    picked, selections = key.picked_shape(), []
    for pick, varying in [] if 0 in picked else key.independent_picks():
        slots = graph.source(SlotReader(key.length(pick), np.asarray(pick.indices).ravel()))
        selected = ufunc(np.greater_equal, graph.reshape(slots, [x.shape[axis] for axis in pick.axes]), 0)
        selections.append(Selection(pick.axes, varying, selected, slots))
    return assign_selections(x, key, value, picked, selections)


def assign_selections(x: Node, key: Key, value: Node, picked: Shape, selections: Sequence[Selection]) -> Node:
    shape = key.result_shape(picked)
    if not fits(value, shape):
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}")
    if 0 in shape:
        return x
    value = graph.broadcast(graph.reshape(value, value.shape[max(value.ndim - len(shape), 0) :]), shape)
    labels: list = [*key.kept[: key.at], *(("picked", i) for i in range(len(picked))), *key.kept[key.at :]]
    for selection in selections:
        first = [("picked", i) for i in selection.varying]
        others = [i for i, label in enumerate(labels) if label not in first]
        value = graph.transpose(value, [*map(labels.index, first), *others])
        value = _scattered(value, selection, [x.shape[axis] for axis in selection.axes])
        labels = [*selection.axes, *(labels[i] for i in others)]
    places = [label if isinstance(label, int) else None for label in labels]
    value = graph.view(value, places, [len(positions) for positions in key.ranges])

    tests = [graph.view(selection.selected, selection.axes, x.shape) for selection in selections]
    for axis, positions in enumerate(key.ranges):
        if positions.step < 0:
            value, positions = shapes.flip(value, axis), positions[::-1]
        if len(positions) < x.shape[axis]:
            value = _spread(value, axis, positions, x.shape[axis])
            tests.append(within(x.shape, axis, positions))
    return (
        where(functools.reduce(functools.partial(ufunc, np.logical_and), tests), value, x) if tests else value
    )


def _scattered(value: Node, selection: Selection, sizes: Sequence[int]) -> Node:
    """`value` with the target's axes in place of its leading ones, which run over the selection."""
    count = len(selection.varying)
    leading, rest = value.shape[:count], value.shape[count:]
    inner, places = graph.unview(value)
    if not set(places) & set(range(count)):
        moved = [None if place is None else place - count + len(sizes) for place in places]
        return graph.view(inner, moved, [*sizes, *rest])
    assert selection.slots is not None
    gathered = graph.gather(graph.reshape(value, [math.prod(leading), *rest]), selection.slots, 0)
    return graph.reshape(gathered, [*sizes, *rest])


def _spread(value: Node, axis: int, positions: range, length: int) -> Node:
    """An array of `length` along `axis`, with `value` at the ascending `positions` and anything between."""
    step = positions.step if len(positions) > 1 else 1
    before, skipped = -(-positions[0] // step), -positions[0] % step
    after = -(-(length + skipped) // step) - before - len(positions)
    repeated = repeat_each(join([before, value, after], axis, value.dtype), step, axis)
    return shapes.along(repeated, axis, slice(skipped, skipped + length))
