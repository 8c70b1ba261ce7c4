"""Rules for the primitives that hold other jaxprs: calls, branches and loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ooc import graph
from ooc.bridge.equations import Equation, is_small, nested
from ooc.bridge.rules.moves import stacked
from ooc.bridge.rules.pointwise import Primitive, each
from ooc.graph import Node
from ooc.ops.core import known_scalar
from ooc.ops.movement import shapes

# Gives the results of an inner jaxpr for these operands.
Evaluate = Callable[[Any, Sequence[Node]], list[Node]]

# A longer scan of small values is quicker as one kernel, and one of large values takes too long to plan.
_SHORT_SCAN, LONGEST_SCAN = 8, 256


def _call(parameter: str, evaluate: Evaluate, equation: Equation, *operands: Node) -> list[Node]:
    return evaluate(equation.params[parameter], operands)


def _platform_index(evaluate: Evaluate, equation: Equation) -> list[Node] | None:
    here = jax.export.default_export_platform()
    matches = [names is None or here in names for names in equation.params["platforms"]]
    return [graph.constant(matches.index(True), np.int32)] if any(matches) else None


def _cond(evaluate: Evaluate, equation: Equation, index: Node, *operands: Node) -> list[Node] | None:
    branches = equation.params["branches"]
    if (known := known_scalar(index)) is not None:
        return evaluate(branches[int(known)], operands)
    # Every branch is computed, and one that is not taken might print, fail or never end.
    risky = any(e.effects or e.primitive.name in ("while", "pure_callback") for e in nested(equation))
    if risky:
        return None
    cases = zip(*(evaluate(branch, operands) for branch in branches), strict=True)
    return [each(Primitive("select_n"), [index, *case], case[0].dtype) for case in cases]


def _scan(evaluate: Evaluate, equation: Equation, *operands: Node) -> list[Node] | None:
    body, length = equation.params["jaxpr"], equation.params["length"]
    if not 0 < length <= (_SHORT_SCAN if is_small(equation) else LONGEST_SCAN):
        return None
    # The parameters that count constants and carries differ between JAX's releases. Ranks do not.
    fixed = sum(v.aval.ndim == inner.ndim for v, inner in zip(equation.invars, body.in_avals, strict=True))
    carried = sum(
        v.aval.ndim == inner.ndim for v, inner in zip(equation.outvars, body.out_avals, strict=True)
    )
    constants, carry = operands[: fixed - carried], list(operands[fixed - carried : fixed])
    sequences = [shapes.unstack(x) for x in operands[fixed:]]
    direction, emitted = -1 if equation.params["reverse"] else 1, []
    for step in range(length)[::direction]:
        results = evaluate(body, [*constants, *carry, *(sequence[step] for sequence in sequences)])
        carry = results[:carried]
        emitted.append(results[carried:])
    return [*carry, *(stacked(parts, 0) for parts in zip(*emitted[::direction], strict=True))]


def _same_data(evaluate: Evaluate, equation: Equation, x: Node) -> list[Node]:
    """A key's node holds its raw data already."""
    return [x]


_inline_jaxpr, _inline_call = functools.partial(_call, "jaxpr"), functools.partial(_call, "call_jaxpr")

RULES: dict[str, Callable[..., list[Node] | None]] = {
    "call": _inline_call,
    "closed_call": _inline_call,
    "cond": _cond,
    "custom_jvp_call": _inline_call,
    "custom_vjp_call": _inline_call,
    "jit": _inline_jaxpr,
    "platform_index": _platform_index,
    "random_unwrap": _same_data,
    "random_wrap": _same_data,
    "remat2": _inline_jaxpr,
    "scan": _scan,
}
