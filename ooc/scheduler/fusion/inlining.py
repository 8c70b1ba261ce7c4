"""Count the operations that XLA compiles for a value, when it computes operands where they are used."""

from __future__ import annotations

from collections.abc import Callable

from ooc import graph
from ooc.graph import Apply, Node


def inlined(node: Node, under: Callable[[Node], frozenset[int]]) -> frozenset[int]:
    """A name for `node`, and for each operation `under` its operands.

    An operation that is wanted at other positions, as through a transpose or a slice, is compiled once
    more. So it gets another name, and `maximum(x, x.T)` is twice as long as `x`.
    """
    names = {hash(node)}
    for i, operand in enumerate(node.operands):
        x, axes = graph.unview(operand)
        if isinstance(node, Apply):
            # -1 stands for None, whose hash differs between processes.
            places = tuple(-1 if axis is None else node.labels[i][axis] for axis in axes)
            in_place = all(place in (-1, axis) for axis, place in enumerate(places))
        else:
            places, in_place = (hash(node), i), False
        names.update(under(x) if in_place else (hash((places, name)) for name in under(x)))
    return frozenset(names)
