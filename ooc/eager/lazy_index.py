"""Read and assign by subscript, running a job first where a lazy index decides the shape."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ooc import graph
from ooc.eager import data_dependent, masked
from ooc.eager.masked import Masked
from ooc.graph import Node
from ooc.jobs.compute import compute
from ooc.ops.core import Operand
from ooc.ops.elementwise import ufunc, where
from ooc.ops.movement import assignment, indexing, shapes
from ooc.ops.movement.subscripts import Pick, parse
from ooc.ops.reductions import functions as reductions
from ooc.ops.reductions import scans
from ooc.options import resolve


def at_hand(x: Any) -> Any:
    """`x`, computed if it is lazy."""
    return compute([x], resolve({}))[0] if isinstance(x, Node) else x


def _locate(mask: Node) -> Node:
    return data_dependent.nonzero(shapes.ravel(mask))[0]


def get(x: Node | Masked, subscript: Any) -> Node | Masked:
    if isinstance(x, Masked) and (further := masked.subscripted(x, subscript)):
        return further
    node, subscript = masked.located((x, subscript))
    key = parse(node.shape, subscript)
    first, *others = subscript if isinstance(subscript, tuple) and subscript else (subscript,)
    is_mask = isinstance(first, Node) and first.dtype == bool and first.ndim
    if is_mask and first.size and masked.is_basic(others):
        return masked.select(indexing.index(node, (*[slice(None)] * first.ndim, *others)), first)
    return indexing.select(node, key.located(_locate))


def put(x: Node, subscript: Any, given: Operand) -> Node:
    if changed := masked.assigned(x, subscript, given):
        return changed
    subscript, given = masked.located((subscript, given))
    key, value = parse(x.shape, subscript), assignment.as_value(given, x.dtype)
    if len(key.picks) == 1 and (pick := key.picks[0]).is_mask:
        if assignment.fits(value, key.result_shape((1,))):
            mask = assignment.as_value(pick.indices, np.dtype(bool))
            return assignment.assign_selections(
                x, key, value, (1,), [assignment.Selection(pick.axes, [], mask, None)]
            )
        if isinstance(pick.indices, Node):
            flat = shapes.ravel(pick.indices)
            slots = where(flat, ufunc(np.subtract, scans.cumsum(flat), 1), graph.constant(0))
            count = int(at_hand(reductions.count_nonzero(flat)))
            selection = assignment.Selection(pick.axes, [0], pick.indices, slots)
            return assignment.assign_selections(x, key, value, (count,), [selection])
    picks = tuple(Pick(pick.axes, at_hand(pick.indices)) for pick in key.located(_locate).picks)
    return assignment.assign(x, replace(key, picks=picks), value)
