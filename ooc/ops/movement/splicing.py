"""Delete and insert slices along an axis, with no index array as long as that axis."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ooc import graph
from ooc.blocks.generated import InterleavedReader, KeptReader
from ooc.graph import Node
from ooc.ops.core import Operand, as_node
from ooc.ops.movement import assignment, shapes
from ooc.ops.movement.joining import join
from ooc.ops.movement.shapes import along

# With up to so many cuts the pieces are joined, which reads faster than a gather. More would slow planning.
_FEW_CUTS = 16


def with_axis(x: Operand, axis: int | None) -> tuple[Node, int]:
    """`x` and an axis of it. Without an axis, it is flattened."""
    node = shapes.ravel(x) if axis is None else as_node(x)
    return node, normalize_axis_index(axis or 0, node.ndim)


def _from_start(obj: Any, axis: int, length: int, last: int) -> np.ndarray:
    """Checked integers up to `last`, as a vector in which none counts from the end."""
    given = np.asarray(obj)
    if not given.size:
        return np.empty(0, np.int64)
    if given.dtype.kind not in "iu":
        raise IndexError(f"obj must be a slice, integers or booleans, not values of type {given.dtype}.")
    for extreme in (int(given.min()), int(given.max())):
        if not -length <= extreme <= last:
            raise IndexError(f"index {extreme} is out of bounds for axis {axis} with size {length}")
    positions = given.astype(np.int64).ravel()
    positions[positions < 0] += length
    return positions


def delete(x: Node, obj: Any, axis: int) -> Node:
    """`numpy.delete`, for an `obj` that is not lazy."""
    length, gone = x.shape[axis], _deleted(obj, axis, x.shape[axis])
    if not len(gone):
        return x
    if isinstance(gone, range) and gone.step == 1:
        gaps = [(gone.start, gone.stop)]
    elif isinstance(gone, range):
        gaps = [(i, i + 1) for i in gone[: _FEW_CUTS + 1]]
    else:
        ends = np.flatnonzero(np.diff(gone, append=length + 1) > 1)[: _FEW_CUTS + 1].tolist()
        gaps = [(int(gone[a + 1]), int(gone[b]) + 1) for a, b in itertools.pairwise([-1, *ends])]
    if len(gaps) > _FEW_CUTS:
        return graph.gather(x, graph.source(KeptReader(length, gone)), axis)
    edges = [0, *itertools.chain(*gaps), length]
    return join([along(x, axis, slice(*edges[i : i + 2])) for i in range(0, len(edges), 2)], axis, x.dtype)


def _deleted(obj: Any, axis: int, length: int) -> range | np.ndarray:
    """The distinct positions that `obj` names, in ascending order."""
    if isinstance(obj, slice):
        gone = range(length)[obj]
        return gone if gone.step > 0 else gone[::-1]
    if (given := np.asarray(obj)).dtype == bool:
        check_mask(given.shape, length)
        return np.flatnonzero(given)
    return np.unique(_from_start(given, axis, length, length - 1))


def check_mask(shape: tuple[int, ...], length: int) -> None:
    if shape != (length,):
        raise ValueError(
            f"A boolean obj of delete must be a vector as long as the axis, {length}, and has shape {shape}."
        )


def insert(x: Node, obj: Any, values: Operand, axis: int) -> Node:
    """`numpy.insert`, for an `obj` that is not lazy."""
    length, new = x.shape[axis], assignment.as_value(values, x.dtype)
    places = _places(obj, axis, length)
    if len(places) == 1:
        new = shapes.with_rank(new, x.ndim)
        # For a lone integer, NumPy takes the first axis of the values to run along `axis`.
        new = new if isinstance(obj, slice) or np.ndim(obj) else shapes.moveaxis(new, 0, axis)
        new, at = _filling(new, x, axis, new.shape[axis]), int(places[0])
        return join([along(x, axis, slice(at)), new, along(x, axis, slice(at, None))], axis, x.dtype)
    new = _filling(new, x, axis, len(places))
    if isinstance(places, range):
        places, new = (places, new) if places.step > 0 else (places[::-1], shapes.flip(new, axis))
    elif (np.diff(places) < 0).any():
        order = np.argsort(places, kind="stable")
        places, new = places[order], graph.gather(new, graph.constant(order), axis)
    if len(places) > _FEW_CUTS:
        return graph.gather(
            join([x, new], axis, x.dtype), graph.source(InterleavedReader(length, places)), axis
        )
    pieces = []
    for i, (start, stop) in enumerate(itertools.pairwise([0, *map(int, places), length])):
        pieces += [along(x, axis, slice(start, stop)), along(new, axis, slice(i, i + 1))]
    return join(pieces, axis, x.dtype)


def _places(obj: Any, axis: int, length: int) -> range | np.ndarray:
    """For each new slice, the position of the old one that it goes before."""
    if isinstance(obj, slice):
        return range(length)[obj]
    given = np.asarray(obj)
    if given.ndim > 1 or (given.dtype == bool and not given.ndim):
        raise ValueError(f"obj of insert must be an integer or a vector, not {given.dtype} of {given.shape}.")
    return _from_start(np.flatnonzero(given) if given.dtype == bool else given, axis, length, length)


def _filling(values: Node, x: Node, axis: int, count: int) -> Node:
    """`values`, broadcast to `count` slices of `x` as an assignment would."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if not assignment.fits(values, shape):
        raise ValueError(f"could not broadcast input array from shape {values.shape} into shape {shape}")
    return graph.broadcast(graph.reshape(values, values.shape[max(values.ndim - x.ndim, 0) :]), shape)
