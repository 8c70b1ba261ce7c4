"""Rules for the primitives that combine values along axes: products, reductions, scans and sorts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ooc import graph
from ooc.blocks.dtypes import is_inexact
from ooc.bridge.equations import Equation, Rule, result_dtype
from ooc.bridge.rules.pointwise import Parameters, bind, each
from ooc.graph import Node
from ooc.kernel import Elementwise, Map, Results, Tile
from ooc.ops.core import cast
from ooc.ops.movement import shapes
from ooc.ops.ordering.sorting import comparisons, mirror_negatives
from ooc.ops.ordering.top_k import top_k
from ooc.ops.products.contract import contract
from ooc.ops.reductions import functions as reductions
from ooc.ops.reductions import scans
from ooc.ops.reductions.extremes import worst
from ooc.ops.reductions.folds import elements
from ooc.work import Work


def _dot_general(equation: Equation, a: Node, b: Node) -> Node:
    (a_summed, b_summed), (a_batch, b_batch) = equation.params["dimension_numbers"]
    shared = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch), strict=True))
    right = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    rows = [axis for axis in range(a.ndim) if axis not in shared.values()]
    result = [*a_batch, *rows, *(label for label in right if label >= a.ndim)]
    dtype = result_dtype(equation)
    with jax.numpy_dtype_promotion("standard"):
        widest = functools.reduce(jnp.promote_types, (a.dtype, b.dtype, dtype))
    return cast(contract([a, b], [range(a.ndim), right], result, widest), dtype)


def _operator_product(equation: Equation, x: Node) -> Node:
    """The matrix of an `ooc.operator` joins the graph like any other operand."""
    matrix, labels = equation.params["matrix"].node, "ki" if equation.params["transposed"] else "ik"
    return contract([cast(matrix, x.dtype), x], [labels, "kj"], "ij", x.dtype)


def _total(function: Callable[..., Node], equation: Equation, x: Node) -> Node:
    return function(x, equation.params["axes"], x.dtype)


def _extreme(largest: bool, equation: Equation, x: Node) -> Node | None:
    if x.dtype.kind == "c":
        return None
    initial = None if x.size else worst(x.dtype, largest)
    return (reductions.max if largest else reductions.min)(x, equation.params["axes"], initial=initial)


def _logical(largest: bool, equation: Equation, x: Node) -> Node | None:
    return _extreme(largest, equation, x) if x.dtype == bool else None


def _position(function: Callable[..., Node], equation: Equation, x: Node) -> Node:
    (axis,) = equation.params["axes"]
    return cast(function(x, axis), result_dtype(equation))


def _running(function: Callable[..., Node], equation: Equation, x: Node) -> Node:
    axis = int(equation.params["axis"])
    if equation.params["reverse"]:
        return shapes.flip(function(shapes.flip(x, axis), axis, x.dtype), axis)
    return function(x, axis, x.dtype)


@dataclass(frozen=True)
class Lanewise(Map):
    """A primitive whose operands and results have one shape, and which needs one axis whole."""

    primitive: str
    parameters: Parameters

    @property
    def name(self) -> str:
        return self.primitive

    def work(self, tile: Tile) -> Work:
        return Work(comparisons=comparisons(elements(tile), max(tile.shape)))

    def scratch(self, tile: Tile) -> int:
        return 3 * elements(tile) * sum(dtype.itemsize for dtype in tile.dtypes)

    def __call__(self, tile: Tile, *operands: jax.Array) -> Results:
        return bind(self.primitive, operands, self.parameters)


def _lanewise(axis_parameter: str, equation: Equation, *operands: Node) -> tuple[Node, ...]:
    kernel = Lanewise(equation.primitive.name, tuple(sorted(equation.params.items())))
    axes, dtypes = range(operands[0].ndim), [x.dtype for x in operands]
    whole = [equation.params[axis_parameter]]
    return graph.apply_many(kernel, operands, [axes] * len(operands), axes, dtypes, whole=whole)


@dataclass(frozen=True)
class TotalOrder(Elementwise):
    """Floats to integers in XLA's order, where the signs of zero and NaN count, or back to floats."""

    dtype: np.dtype

    def __call__(self, *operands: jax.Array) -> jax.Array:
        (x,) = operands
        if is_inexact(self.dtype):
            return mirror_negatives(x).view(self.dtype)
        return mirror_negatives(x.view(self.dtype))


def _top_k(equation: Equation, x: Node) -> list[Node]:
    integers = np.dtype(f"i{x.dtype.itemsize}")
    keys = each(TotalOrder(integers), [x], integers) if is_inexact(x.dtype) else x
    best, positions = top_k(keys, equation.params["k"], axis=equation.params["axis"])
    best = each(TotalOrder(x.dtype), [best], x.dtype) if is_inexact(x.dtype) else best
    return [best, cast(positions, equation.outvars[1].aval.dtype)]


RULES: dict[str, Rule] = {
    "argmax": functools.partial(_position, reductions.argmax),
    "argmin": functools.partial(_position, reductions.argmin),
    "cumlogsumexp": functools.partial(_lanewise, "axis"),
    "cummax": functools.partial(_lanewise, "axis"),
    "cummin": functools.partial(_lanewise, "axis"),
    "cumprod": functools.partial(_running, scans.cumprod),
    "cumsum": functools.partial(_running, scans.cumsum),
    "dot_general": _dot_general,
    "ooc_operator": _operator_product,
    "reduce_and": functools.partial(_logical, False),
    "reduce_max": functools.partial(_extreme, True),
    "reduce_min": functools.partial(_extreme, False),
    "reduce_or": functools.partial(_logical, True),
    "reduce_prod": functools.partial(_total, reductions.prod),
    "reduce_sum": functools.partial(_total, reductions.sum),
    "sort": functools.partial(_lanewise, "dimension"),
    "top_k": _top_k,
}
