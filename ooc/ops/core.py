"""What every operation starts from: operands as nodes, casts, and elementwise kernels."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from ooc import graph
from ooc.blocks.adapters.wrap import wrap
from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import checked_dtype
from ooc.blocks.memory import MemoryReader
from ooc.graph import Node
from ooc.kernel import Elementwise
from ooc.ops.sealing import sealed

# A node, a scalar, a nested list, or an array of another library.
Operand = Any


def as_node(x: Operand) -> Node:
    if isinstance(x, Node):
        return x
    if isinstance(x, list | tuple) and holds_nodes(x):
        parts = [as_node(part) for part in x]
        if len(shapes := {part.shape for part in parts}) > 1:
            raise ValueError(f"The items of a list must have one shape to make an array, not {shapes}.")
        rows = [graph.broadcast(part, (1, *part.shape)) for part in parts]
        return graph.concat(rows, 0, result_type(*parts))
    return graph.source(wrap(x))


def holds_nodes(x: object) -> bool:
    """Whether `x` is a node, or a nested list with one in it."""
    return any(map(holds_nodes, x)) if isinstance(x, list | tuple) else isinstance(x, Node)


def is_weak(x: object) -> bool:
    """Whether `x` is a Python number, which takes the precision of the arrays that it meets."""
    return type(x) in (int, float, complex)


def result_type(*operands: Operand) -> np.dtype:
    types = [x if is_weak(x) else as_node(x).dtype for x in operands]
    return checked_dtype(np.result_type(*types), "The result")


def as_type(x: Operand, dtype: DTypeLike) -> Node:
    """`x` as a node of type `dtype`. A Python integer that does not fit raises OverflowError."""
    if not is_weak(x):
        return cast(as_node(x), dtype)
    return _number(x, str(x) if x == 0 or type(x) is complex else "", checked_dtype(dtype, "The result"))


@lru_cache(maxsize=256, typed=True)
def _number(x: complex, spelling: str, dtype: np.dtype) -> Node:
    """`spelling` tells apart zeros of either sign, which are equal as keys."""
    return graph.constant(x, dtype)


def known_scalar(x: Node) -> np.ndarray | None:
    """The value that all elements of `x` have, if it is a constant."""
    inner = graph.unview(x)[0]
    if isinstance(inner, graph.Source) and isinstance(inner.reader, MemoryReader) and not inner.shape:
        return inner.reader.array
    return None


def as_shape(shape: int | Iterable[int]) -> Shape:
    """A shape argument as a tuple."""
    sizes = as_integers(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"negative dimensions are not allowed, and the shape is {sizes}")
    return sizes


def as_integers(values: Any) -> tuple[int, ...]:
    """One integer or several as a tuple."""
    single = not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    return tuple(map(operator.index, [values] if single else values))


def broadcast_shapes(*shapes: int | Iterable[int]) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    given = [as_shape(shape) for shape in shapes]
    result = [1] * max(map(len, given), default=0)
    for shape in given:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " ".join(map(str, given))
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def elementwise(kernel: Elementwise, operands: Sequence[Node], dtype: DTypeLike) -> Node:
    """`kernel` over the operands, broadcast together. They keep their types."""
    shapes = list(dict.fromkeys(x.shape for x in operands if x.shape))
    shape = shapes[0] if len(shapes) == 1 else broadcast_shapes(*shapes)
    axes = range(len(shape))
    return graph.apply(
        kernel, [graph.broadcast(x, shape) for x in operands], [axes] * len(operands), axes, dtype
    )


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: np.dtype
    # False under `ooc.jit`, where the answer is what XLA makes of the program.
    seals: bool = True

    def __call__(self, *operands: jax.Array) -> jax.Array:
        (x,) = operands
        if self.dtype.kind == "b":
            return x != 0
        result = (x.real if x.dtype.kind == "c" and self.dtype.kind != "c" else x).astype(self.dtype)
        # Of all casts, only that of a mask lets XLA rewrite the arithmetic that follows.
        return sealed(result) if x.dtype == bool and self.seals else result


def cast(x: Node, dtype: DTypeLike) -> Node:
    dtype = checked_dtype(dtype, "The result of astype")
    if x.dtype == dtype:
        return x
    if (value := known_scalar(x)) is not None:
        with np.errstate(all="ignore"):
            value = (value if dtype.kind in "bc" else value.real).astype(dtype)
        return graph.broadcast(graph.constant(value), x.shape)
    return elementwise(Cast(dtype), [x], dtype)


def check_device(device: Any) -> None:
    """Accept the Array API's `device` argument."""
    if device is not None and getattr(device, "platform", device) != "cpu":
        raise ValueError(
            f'A lazy array is on no device, so device={device!r} must be "cpu" or None. '
            "Pass the device to compute, store or to_jax, or set it with ooc.config."
        )
