"""Read and assign by subscript, running a job first where a lazy index decides the shape."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ooc import dependent, graph
from ooc.graph import Node
from ooc.ops import assignment, indexing, reductions, scans, shapes
from ooc.ops.core import Operand
from ooc.ops.elementwise import ufunc, where
from ooc.ops.keys import Pick, parse
from ooc.options import resolve
from ooc.scheduler import jobs


def at_hand(x: Any) -> Any:
    """`x`, computed if it is lazy."""
    return jobs.compute([x], resolve({}))[0] if isinstance(x, Node) else x


def _locate(mask: Node) -> Node:
    return dependent.nonzero(shapes.ravel(mask))[0]


def get(x: Node, subscript: Any) -> Node:
    key = parse(x.shape, subscript)
    if isinstance(subscript, Node) and subscript.dtype == bool and subscript.shape == x.shape != ():
        # The selected elements take no more room than their positions would.
        return dependent.compress(x, subscript)
    return indexing.select(x, key.located(_locate))


def put(x: Node, subscript: Any, given: Operand) -> Node:
    key, value = parse(x.shape, subscript), assignment.as_value(given, x.dtype)
    if len(key.picks) == 1 and (pick := key.picks[0]).is_mask:
        if assignment.fits(value, key.result_shape((1,))):
            mask = assignment.as_value(pick.indices, np.dtype(bool))
            return assignment.assign_targets(
                x, key, value, (1,), [assignment.Target(pick.axes, [], mask, None)]
            )
        if isinstance(pick.indices, Node):
            flat = shapes.ravel(pick.indices)
            slots = where(flat, ufunc(np.subtract, scans.cumsum(flat), 1), graph.constant(0))
            count = int(at_hand(reductions.count_nonzero(flat)))
            target = assignment.Target(pick.axes, [0], pick.indices, slots)
            return assignment.assign_targets(x, key, value, (count,), [target])
    picks = tuple(Pick(pick.axes, at_hand(pick.indices)) for pick in key.located(_locate).picks)
    return assignment.assign(x, replace(key, picks=picks), value)
