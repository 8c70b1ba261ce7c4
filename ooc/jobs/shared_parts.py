"""Find the parts of an expression that every job of a loop over it would compute again.

In `x - x.mean(0)` that is the mean: without it no row of the result can be made, and it takes a pass over
all of `x`. Both functions take an expression whose selections have been pushed down, so that a slice of a
product costs only its own part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.graph import Apply, Node
from ooc.jobs.deferred import is_deferred
from ooc.kernel import Fold
from ooc.scheduler.fusion.cuts import fuse
from ooc.scheduler.fusion.pushdown import push_down
from ooc.scheduler.fusion.runs import Runs
from ooc.scheduler.machine import Machine

# A sum of this many terms takes longer to repeat than to read back.
_COSTLY_TERMS = 1024


def shared_by_passes(x: Node, room: float = math.inf) -> list[Node]:
    """For jobs that each read all of `x`: its outermost reductions and long products, up to `room` bytes."""
    parts: dict[Node, None] = {}

    def operands(node: Node) -> Sequence[Node]:
        nonlocal room
        if node not in parts and node.nbytes <= room and _is_costly(node):
            parts[node], room = None, room - node.nbytes
        return () if node in parts else node.operands

    graph.walk([x], operands)
    return list(parts)


def _is_costly(node: Node) -> bool:
    if is_deferred(node):
        return True
    if not (isinstance(node, Apply) and (isinstance(node.kernel, Fold) or node.whole)):
        return False
    shrinks = node.size <= sum(graph.unview(x)[0].size for x in node.operands)
    return shrinks or math.prod(node.sizes[node.ndim :]) >= _COSTLY_TERMS


def shared_by_slabs(x: Node, slab: Shape, machine: Machine) -> list[Node]:
    """For jobs that each make a box of `x` of the shape `slab`: what even one box needs in full.

    The planner decides. A thin slice along each axis that is cut is fused as a job would be, and any
    node of `x` that such a job keeps, untouched by the slicing, is shared.
    """
    needed: set[Node] = set()
    for axis, (length, side) in enumerate(zip(x.shape, slab, strict=True)):
        # Three places, since a concatenation has other expressions at its ends. The slices are two thick,
        # since an axis of length 1 is simplified away.
        for start in {0, (length - 2) // 2, length - 2} if side < length else ():
            thin = [range(start, start + 2) if i == axis else range(n) for i, n in enumerate(x.shape)]
            needed.update(fuse(Runs(push_down([graph.sliced(x, thin)]), machine), machine).kept)
    return [node for node in graph.walk([x], lambda n: () if n in needed else n.operands) if node in needed]
