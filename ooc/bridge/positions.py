"""Refuse a position or a count that its 32-bit type cannot hold.

JAX seldom meets an array of 2**31 elements, and lets both wrap without a word. The lengths are known from
the trace, so the refusal comes before any work. Other integer arithmetic wraps, as it does in JAX.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ooc import graph
from ooc.bridge.equations import Equation, result_dtype, result_shape, user_line
from ooc.bridge.rules.pointwise import Primitive
from ooc.graph import Apply, Node
from ooc.ops.core import Cast, known_scalar
from ooc.ops.reductions.folds import Sum

REMEDY = (
    'Turn on x64 mode with jax.config.update("jax_enable_x64", True) and use 64-bit integers, '
    "or use ooc's own function outside ooc.jit."
)
# How many steps back to look for the mask that is being counted.
_DEEPEST = 8


def refuse_overflow(operands: Sequence[Node], callers: Sequence[Equation]) -> None:
    """Raise if the last of `callers` needs a position or a count that is too large for its type."""
    equation = callers[-1]
    for kind, dtype, greatest in _needs(equation, operands):
        # Narrower types are never JAX's choice, so the user has asked for their wrapping.
        if dtype in (np.int32, np.uint32) and greatest > np.iinfo(dtype).max:
            raise OverflowError(
                f"ooc.jit cannot run {equation.primitive.name}, at {user_line(callers)}: a {kind} there may "
                f"reach {greatest:,}, which its type {dtype} does not hold. {REMEDY}"
            )


def _needs(equation: Equation, operands: Sequence[Node]) -> list[tuple[str, Any, int]]:
    """The positions and counts that the equation makes or reads by: their kind, type and greatest value."""
    name, params = equation.primitive.name, equation.params

    def lengths(axes: Sequence[int]) -> list[int]:
        return [operands[0].shape[axis] for axis in axes]

    def position(dtype: Any, sides: Sequence[int]) -> tuple[str, Any, int]:
        return "position", dtype, max(sides, default=0) - 1

    def count(terms: int, *factors: Node) -> tuple[str, Any, int]:
        return "count", result_dtype(equation), terms * math.prod(map(_most_counted, factors))

    if name in ("argmax", "argmin"):
        return [position(result_dtype(equation), lengths(params["axes"]))]
    if name == "iota":
        return [position(result_dtype(equation), [result_shape(equation)[params["dimension"]]])]
    if name in ("dynamic_slice", "dynamic_update_slice"):
        x, starts = operands[0], operands[len(operands) - operands[0].ndim :]
        window = result_shape(equation) if name == "dynamic_slice" else operands[1].shape
        return [
            position(start.dtype, [length - size + 1])
            for start, length, size in zip(starts, x.shape, window, strict=True)
            if known_scalar(start) != 0
        ]
    if name == "gather" or name.startswith("scatter"):
        # The third field of both kinds of dimension numbers lists the axes that are indexed.
        indices = operands[1]
        needs = [position(indices.dtype, lengths(params["dimension_numbers"][2]))]
        adds = name in ("scatter-add", "scatter-sub")
        return [*needs, count(math.prod(indices.shape[:-1]), operands[2])] if adds else needs
    if name == "reduce_sum":
        return [count(math.prod(lengths(params["axes"])), *operands)]
    if name == "cumsum":
        return [count(operands[0].shape[params["axis"]], *operands)]
    if name == "dot_general":
        return [count(math.prod(lengths(params["dimension_numbers"][0][0])), *operands)]
    return []


def _most_counted(x: Node, depth: int = _DEEPEST) -> int:
    """How many things one element may count: 1 for a mask, more for sums of one, and 0 if it is no count."""
    x = graph.unmove(x)[0]
    if x.dtype == bool or known_scalar(x) == 1:
        return 1
    if not depth or not isinstance(x, Apply):
        return 0
    if isinstance(x.kernel, Cast):
        return _most_counted(x.operands[0], depth - 1)
    if isinstance(x.kernel, Sum):
        return math.prod(x.sizes[x.ndim :]) * _most_counted(x.operands[0], depth - 1)
    if isinstance(x.kernel, Primitive) and x.kernel.name in ("select_n", "mul"):
        # As in where(mask, 1, 0), or the product of two masks.
        parts = x.operands[1:] if x.kernel.name == "select_n" else x.operands
        counts = [_most_counted(part, depth - 1) for part in parts if known_scalar(part) != 0]
        return max(counts, default=0) if all(counts) else 0
    return 0
