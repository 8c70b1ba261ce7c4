"""Rules for the primitives that hold other jaxprs and call them once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ooc import graph
from ooc.bridge.equations import Equation
from ooc.graph import Node

# Gives the results of an inner jaxpr for these operands.
Evaluate = Callable[[Any, Sequence[Node]], list[Node]]


def _call(parameter: str, evaluate: Evaluate, equation: Equation, *operands: Node) -> list[Node]:
    return evaluate(equation.params[parameter], operands)


def _platform_index(evaluate: Evaluate, equation: Equation) -> list[Node] | None:
    here = jax.export.default_export_platform()
    matches = [names is None or here in names for names in equation.params["platforms"]]
    return [graph.constant(matches.index(True), np.int32)] if any(matches) else None


def _same_data(evaluate: Evaluate, equation: Equation, x: Node) -> list[Node]:
    """A key's node holds its raw data already."""
    return [x]


_inline_jaxpr, _inline_call = functools.partial(_call, "jaxpr"), functools.partial(_call, "call_jaxpr")

RULES: dict[str, Callable[..., list[Node] | None]] = {
    "call": _inline_call,
    "closed_call": _inline_call,
    "custom_jvp_call": _inline_call,
    "custom_vjp_call": _inline_call,
    "jit": _inline_jaxpr,
    "platform_index": _platform_index,
    "random_unwrap": _same_data,
    "random_wrap": _same_data,
    "remat2": _inline_jaxpr,
}
