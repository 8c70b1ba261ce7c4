"""Rules for the primitives that work element by element. One kernel binds any of them by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from ooc import graph
from ooc.blocks.dtypes import is_inexact
from ooc.bridge.axis_labels import ELEMENTWISE, IDENTITIES
from ooc.bridge.equations import Equation, Rule, result_dtype, result_shape
from ooc.graph import Node
from ooc.kernel import Elementwise, Map, Tile
from ooc.ops.core import Cast, broadcast_shapes, cast, elementwise

Parameters = tuple[tuple[str, Any], ...]


def bind(primitive: str, operands: Sequence[jax.Array], parameters: Parameters) -> Any:
    return getattr(lax, f"{primitive}_p").bind(*operands, **dict(parameters))


@dataclass(frozen=True)
class Primitive(Elementwise):
    primitive: str
    parameters: Parameters = ()

    @property
    def name(self) -> str:
        return self.primitive

    def __call__(self, *operands: jax.Array) -> jax.Array:
        return bind(self.primitive, operands, self.parameters)


def each(kernel: Elementwise, operands: Sequence[Node], dtype: DTypeLike) -> Node:
    """`kernel` over the operands, computed once along the axes where all of them repeat."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    if 0 in shape:
        return graph.empty(shape, np.dtype(dtype))
    views = [graph.unview(graph.broadcast(x, shape)) for x in operands]
    varying = sorted({axis for _, axes in views for axis in axes if axis is not None})
    lengths = [shape[axis] for axis in varying]
    compact = [
        graph.view(x, [None if axis is None else varying.index(axis) for axis in axes], lengths)
        for x, axes in views
    ]
    return graph.view(elementwise(kernel, compact, dtype), varying, shape)


def choose(condition: Node, if_true: Node, if_false: Node) -> Node:
    return each(Primitive("select_n"), [condition, if_false, if_true], if_true.dtype)


def _elementwise(equation: Equation, *operands: Node) -> Node:
    kernel = Primitive(equation.primitive.name, tuple(sorted(equation.params.items())))
    return each(kernel, operands, result_dtype(equation))


def add(x: Node, y: Node) -> Node:
    return each(Primitive("or" if x.dtype == bool else "add"), [x, y], x.dtype)


def _convert(equation: Equation, x: Node) -> Node:
    dtype = result_dtype(equation)
    if is_inexact(x.dtype) and dtype.kind in "iu":
        # `cast` leaves constants to NumPy, which treats NaN and overflow in another way.
        return each(Cast(dtype), [x], dtype)
    if x.dtype == bool and is_inexact(dtype):
        return each(Cast(dtype, seals=False), [x], dtype)
    inner, axes = graph.unview(x)
    return graph.view(cast(inner, dtype), axes, x.shape)


@dataclass(frozen=True)
class Bitcast(Map):
    """To a type of another width. The narrower type has one more axis, for the parts of an element."""

    dtype: np.dtype

    def __call__(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(operands[0], self.dtype)


def _bitcast(equation: Equation, x: Node) -> Node:
    dtype, shape = result_dtype(equation), result_shape(equation)
    if dtype.itemsize == x.dtype.itemsize:
        return each(Primitive("bitcast_convert_type", (("new_dtype", dtype),)), [x], dtype)
    parts = dict(list(enumerate(shape))[x.ndim :])
    return graph.apply(Bitcast(dtype), [x], [range(x.ndim)], range(len(shape)), dtype, sizes=parts)


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(IDENTITIES.split(), lambda equation, *operands: operands),
    "add_any": lambda equation, x, y: add(x, y),
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
}
