"""Keep the graph of a traced function, so that the next call only exchanges the arrays under it.

Lowering a model takes about as long as running it on a few tokens. It depends on how the arguments are
transposed and cast, and on which of them are the same array, but not on where their values come from.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ooc import graph
from ooc.bridge.log_sum_exp import in_one_pass
from ooc.bridge.lowering import Lowering
from ooc.graph import Apply, Gather, Node, Reshape, Slice, Source, View
from ooc.jobs.deferred import UnboundError, placeholder, rebuilt
from ooc.ops.core import Cast, known_scalar
from ooc.options import resolve


class Template:
    """The results of a jaxpr at the positions `wanted`, for one form of its arguments at a time."""

    def __init__(self, jaxpr: Any, wanted: Sequence[int]) -> None:
        self._jaxpr, self._wanted, self._lowering = jaxpr, wanted, Lowering()
        self._needs_values = bool(jaxpr.effects)
        self._last: tuple[Any, list[Node]] = None, []

    def results(self, arguments: Sequence[Node]) -> list[Node]:
        arrays = dict.fromkeys(_array_under(x) for x in arguments if x.size)
        if self._needs_values or not all(map(_is_only_read, arrays)):
            return self._lowered(arguments)
        holes = {x: placeholder(i, x.shape, x.dtype) for i, x in enumerate(arrays)}
        general = graph.substitute(arguments, holes)
        # The budget decides whether a loop with a callback is one kernel.
        form, (last_form, results) = (general, resolve({}).memory), self._last
        if form != last_form:
            try:
                results = self._lowered(general)
            except UnboundError:
                self._needs_values = True
                return self._lowered(arguments)
            self._last, self._needs_values = (form, results), self._lowering.runs_at_the_call
        return rebuilt(results, {hole: x for x, hole in holes.items()})

    def _lowered(self, arguments: Sequence[Node]) -> list[Node]:
        return in_one_pass(self._lowering.evaluate(self._jaxpr, arguments, wanted=self._wanted))


def _array_under(x: Node) -> Node:
    while isinstance(x, View) or (isinstance(x, Apply) and isinstance(x.kernel, Cast)):
        x = x.operands[0]
    return x


def _is_only_read(x: Node) -> bool:
    """Rules look into constants and computed values, and may do better for what they find."""
    return isinstance(x, Source | Slice | Gather | Reshape) and known_scalar(x) is None
