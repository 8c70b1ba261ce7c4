"""Arrays that take no storage: elementwise functions of constants and positions."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ooc import graph
from ooc.blocks.dtypes import checked_dtype
from ooc.graph import Node
from ooc.ops.core import Operand, as_node, cast, check_device, is_weak, result_type
from ooc.ops.elementwise import ufunc, where
from ooc.ops.movement import shapes
from ooc.ops.movement.rearranging import diagonal_mask

Type = DTypeLike | None


def _type(dtype: Type, default: DTypeLike = np.float64) -> np.dtype:
    return checked_dtype(default if dtype is None else dtype, "The new array")


def full(
    shape: Any, fill_value: Operand, dtype: Type = None, order: str = "C", *, device: Any = None
) -> Node:
    """An array with `fill_value` everywhere."""
    check_device(device)
    if dtype is not None and type(fill_value) is int:
        fill_value = np.asarray(fill_value, _type(dtype))
    value = as_node(fill_value)
    return shapes.broadcast_to(cast(value, _type(dtype, value.dtype)), shape)


def zeros(shape: Any, dtype: Type = None, order: str = "C", *, device: Any = None) -> Node:
    """An array of zeros."""
    return full(shape, 0, _type(dtype), device=device)


def ones(shape: Any, dtype: Type = None, order: str = "C", *, device: Any = None) -> Node:
    """An array of ones."""
    return full(shape, 1, _type(dtype), device=device)


def empty(shape: Any, dtype: Type = None, order: str = "C", *, device: Any = None) -> Node:
    """An array to assign into. It holds zeros."""
    return zeros(shape, dtype, device=device)


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    dtype: Type = None,
    order: str = "K",
    *,
    shape: Any = None,
    device: Any = None,
) -> Node:
    """An array of the shape and type of `x`, with `fill_value` everywhere."""
    x = as_node(x)
    return full(x.shape if shape is None else shape, fill_value, _type(dtype, x.dtype), device=device)


def zeros_like(
    x: Operand, /, dtype: Type = None, order: str = "K", *, shape: Any = None, device: Any = None
) -> Node:
    """Zeros in the shape and type of `x`."""
    return full_like(x, 0, dtype, shape=shape, device=device)


def ones_like(
    x: Operand, /, dtype: Type = None, order: str = "K", *, shape: Any = None, device: Any = None
) -> Node:
    """Ones in the shape and type of `x`."""
    return full_like(x, 1, dtype, shape=shape, device=device)


def empty_like(
    x: Operand, /, dtype: Type = None, order: str = "K", *, shape: Any = None, device: Any = None
) -> Node:
    """An array to assign into, of the shape and type of `x`. It holds zeros."""
    return zeros_like(x, dtype, shape=shape, device=device)


def _against_diagonal(compare: np.ufunc, rows: int, columns: int | None, k: int, dtype: Type) -> Node:
    return cast(diagonal_mask(compare, rows, rows if columns is None else columns, k), _type(dtype))


def eye(N: int, M: int | None = None, k: int = 0, dtype: Type = None, *, device: Any = None) -> Node:
    """An `N` by `M` matrix with ones on the diagonal `k` and zeros elsewhere."""
    check_device(device)
    return _against_diagonal(np.equal, N, M, k, dtype)


def identity(n: int, dtype: Type = None) -> Node:
    """The `n` by `n` identity matrix."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Type = None) -> Node:
    """An `N` by `M` matrix with ones on and below the diagonal `k`, and zeros above."""
    return _against_diagonal(np.less_equal, N, M, k, dtype)


def arange(start: Any, /, stop: Any = None, step: Any = 1, dtype: Type = None, *, device: Any = None) -> Node:
    """The values from `start`, in steps of `step`, up to but without `stop`."""
    check_device(device)
    given = (*((0, start) if stop is None else (start, stop)), 1 if step is None else step)
    dtype = _type(
        dtype, np.result_type(np.int64, *(np.asarray(x) for x in given)) if dtype is None else dtype
    )
    start, stop, step = (np.asarray(x).item() for x in given)
    if step == 0:
        raise ZeroDivisionError("The step of arange is zero.")
    if all(isinstance(x, int) for x in (start, stop, step)):
        length = -((start - stop) // step)
    elif math.isfinite(steps := (stop - start) / step):
        # The quotient can underflow, and the first value is there all the same.
        length = math.ceil(steps) or int(start != stop and (start < stop) == (step > 0))
    else:
        raise ValueError(f"arange cannot compute a length from {start}, {stop} and {step}.")
    if length >= 2**63:
        raise ValueError("Maximum allowed size exceeded")
    if length <= 0:
        return graph.empty((0,), dtype)
    if dtype.kind == "b" and length > 2:
        raise TypeError("arange() is only supported for booleans when the result has at most length 2.")
    # As in NumPy, the step is the difference of the first two values after rounding to the type.
    firsts = np.array([start, start + step][:length], dtype)
    firsts = firsts.astype(np.int64 if dtype.kind in "biu" else np.result_type(dtype, np.float32))
    if length == 1:
        return cast(graph.constant(firsts), dtype)
    values, delta = cast(graph.iota((length,)), firsts.dtype), np.diff(firsts)[0]
    values = values if delta == 1 else ufunc(np.multiply, values, delta)
    return cast(values if firsts[0] == 0 else ufunc(np.add, values, firsts[0]), dtype)


def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Type = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`; with `retstep`, their lazy spacing too."""
    check_device(device)
    if (num := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    working = result_type(start, stop, 1.0)
    ends = [graph.constant(x, working) if is_weak(x) else cast(as_node(x), working) for x in (start, stop)]
    first, last = shapes.broadcast_arrays(*ends)
    intervals, position = num - bool(endpoint), graph.iota((num, *first.shape))
    span = ufunc(np.subtract, last, first)
    step = ufunc(np.divide, span, intervals if intervals > 0 else math.nan)
    offsets = ufunc(np.multiply, cast(position, working), step)
    values = where(ufunc(np.equal, position, 0), first, ufunc(np.add, offsets, first))
    if endpoint and num > 1:
        values = where(ufunc(np.equal, position, intervals), last, values)
    dtype = _type(dtype, working)
    values = cast(ufunc(np.floor, values) if dtype.kind in "iu" else values, dtype)
    values = shapes.moveaxis(values, 0, axis)
    return (values, step) if retstep else values


def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: Type = None,
) -> Node:
    """`base` to the powers `linspace(start, stop, num, endpoint)`."""
    values = ufunc(np.power, base, linspace(start, stop, num, endpoint))
    return cast(values, _type(dtype, values.dtype))


def meshgrid(
    *arrays: Operand, indexing: str = "xy", sparse: bool = False, copy: bool = True
) -> tuple[Node, ...]:
    """For each vector, its values along one axis of the grid that the vectors span."""
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    vectors, axes = [shapes.ravel(x) for x in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = tuple(
        graph.reshape(x, [x.size if i == axis else 1 for i in range(len(axes))])
        for x, axis in zip(vectors, axes, strict=True)
    )
    return lines if sparse else shapes.broadcast_arrays(*lines)
