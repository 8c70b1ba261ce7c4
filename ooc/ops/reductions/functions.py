"""NumPy's reductions, each one fold over the reduced axes."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from ooc import graph
from ooc.blocks.dtypes import checked_dtype, is_inexact
from ooc.blocks.memory import CheckedIotaReader
from ooc.graph import Node
from ooc.kernel import Fold
from ooc.ops import elementwise
from ooc.ops.core import Operand, as_node, cast
from ooc.ops.elementwise import ufunc
from ooc.ops.reductions.extremes import ArgExtreme, Extreme, worst
from ooc.ops.reductions.folds import Mean, Prod, Sum, Variance

Axes = int | Sequence[int] | None
Type = DTypeLike | None


def refuse_out(out: object) -> None:
    if out is not None:
        raise TypeError("Pass out= by keyword, and as an ooc.Array: the result is lazy.")


def reduced_axes(x: Node, axis: Axes) -> tuple[int, ...]:
    # NumPy lets 0 and -1 name the one element of a 0-d array.
    if axis is None or (x.ndim == 0 and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def kept_axes(x: Node, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def with_kept_dims(result: Node, x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    """A reduction of `x`, with `axes` put back at length 1 if `keepdims`."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return graph.reshape(result, shape) if keepdims else result


def total_type(x: Node, dtype: Type) -> np.dtype:
    """The type of a sum or product of `x`."""
    if dtype is not None:
        return checked_dtype(dtype, "The result")
    return x.dtype if is_inexact(x.dtype) else np.dtype(np.uint64 if x.dtype.kind == "u" else np.int64)


def narrowed(x: Node, dtype: np.dtype) -> Node:
    """`x` cast to `dtype`, unless that only widens it, which kernels do as they go."""
    return x if np.can_cast(x.dtype, dtype) else cast(x, dtype)


def without_nan(x: Operand, fill: int) -> Node:
    x = as_node(x)
    return (
        elementwise.where(ufunc(np.isnan, x), graph.constant(fill, x.dtype), x) if is_inexact(x.dtype) else x
    )


def _fold(kernel: Fold, operands: Sequence[Node], axis: Axes, keepdims: bool, dtype: np.dtype) -> Node:
    x = operands[0]
    axes = reduced_axes(x, axis)
    labels: Sequence[int | None] = range(x.ndim)
    inner, places = graph.unview(x)
    if len(operands) == 1 and inner.size == x.size and inner.ndim == x.ndim and None not in places:
        # The kernel picks its loop by the order in which the axes are stored.
        operands, labels = [inner], places
    result = graph.apply(kernel, operands, [labels] * len(operands), kept_axes(x, axes), dtype)
    return with_kept_dims(result, x, axes, keepdims)


def _masks(x: Node, where: Operand) -> list[Node]:
    if where is True:
        return []
    mask = as_node(where)
    if mask.dtype != bool:
        raise TypeError(f"where= has dtype {mask.dtype}. Pass a boolean array.")
    if np.broadcast_shapes(mask.shape, x.shape) != x.shape:
        raise ValueError(f"where= has shape {mask.shape}, which does not broadcast to the array's {x.shape}.")
    return [graph.broadcast(mask, x.shape)]


def _filled(x: Node, where: Operand, fill: Any) -> Node:
    masks = _masks(x, where)
    return elementwise.where(masks[0], x, graph.constant(fill, x.dtype)) if masks else x


def _initial(value: Operand, dtype: np.dtype) -> Node:
    node = cast(value, dtype) if isinstance(value, Node) else graph.constant(value, dtype)
    if node.ndim:
        raise ValueError(f"initial= has shape {node.shape}. Pass a scalar.")
    return node


def sum(
    a: Operand,
    axis: Axes = None,
    dtype: Type = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Node:
    """The sum over `axis`. Floats are added in 64 bits."""
    refuse_out(out)
    x = as_node(a)
    dtype = total_type(x, dtype)
    kernel = Extreme(largest=True) if dtype.kind == "b" else Sum(dtype)
    result = _fold(kernel, [_filled(narrowed(x, dtype), where, 0)], axis, keepdims, dtype)
    return result if initial is None else ufunc(np.add, result, _initial(initial, dtype))


def prod(
    a: Operand,
    axis: Axes = None,
    dtype: Type = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Node:
    """The product over `axis`."""
    refuse_out(out)
    x = as_node(a)
    dtype = total_type(x, dtype)
    kernel = Extreme(largest=False) if dtype.kind == "b" else Prod(dtype)
    result = _fold(kernel, [_filled(narrowed(x, dtype), where, 1)], axis, keepdims, dtype)
    return result if initial is None else ufunc(np.multiply, result, _initial(initial, dtype))


def nansum(a: Operand, *arguments: Any, **keywords: Any) -> Node:
    """`sum`, with NaN counted as 0."""
    return sum(without_nan(a, 0), *arguments, **keywords)


def nanprod(a: Operand, *arguments: Any, **keywords: Any) -> Node:
    """`prod`, with NaN counted as 1."""
    return prod(without_nan(a, 1), *arguments, **keywords)


def any(
    a: Operand, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: Operand = True
) -> Node:
    """Whether any element along `axis` is true."""
    return sum(a, axis, bool, out, keepdims, where=where)


def all(
    a: Operand, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: Operand = True
) -> Node:
    """Whether every element along `axis` is true."""
    return prod(a, axis, bool, out, keepdims, where=where)


def count_nonzero(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """How many elements along `axis` are not zero."""
    return sum(cast(as_node(a), bool), axis, keepdims=keepdims)


def _mean_type(x: Node, dtype: Type) -> np.dtype:
    if dtype is not None:
        return checked_dtype(dtype, "The result")
    return x.dtype if is_inexact(x.dtype) else np.dtype(np.float64)


def _means(name: str, skip_nan: bool, summary: str) -> Any:
    def function(
        a: Operand,
        axis: Axes = None,
        dtype: Type = None,
        out: None = None,
        keepdims: bool = False,
        *,
        where: Operand = True,
    ) -> Node:
        refuse_out(out)
        x = as_node(a)
        dtype = _mean_type(x, dtype)
        skip = skip_nan and is_inexact(x.dtype)
        if skip and not is_inexact(dtype):
            raise TypeError(f"{name} of {x.dtype} values cannot have dtype {dtype}. Pass a floating type.")
        values = x if is_inexact(dtype) and x.dtype.kind != "c" else narrowed(x, dtype)
        return _fold(Mean(dtype, skip), [values, *_masks(x, where)], axis, keepdims, dtype)

    return named(function, name, summary)


def _variances(name: str, root: bool, skip_nan: bool, summary: str) -> Any:
    def function(
        a: Operand,
        axis: Axes = None,
        dtype: Type = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Operand = True,
        mean: Operand = None,
        correction: float | None = None,
    ) -> Node:
        refuse_out(out)
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        x, ddof = as_node(a), float(ddof if correction is None else correction)
        result_type = _mean_type(x, dtype)
        if dtype is None and x.dtype.kind == "c":
            result_type = np.finfo(x.dtype).dtype
        kernel = Variance(result_type, ddof, root, skip_nan and is_inexact(x.dtype), mean is not None)
        if mean is not None:
            x = ufunc(np.subtract, x if is_inexact(x.dtype) else cast(x, np.float64), mean)
        return _fold(kernel, [x, *_masks(x, where)], axis, keepdims, result_type)

    return named(function, name, summary)


def _require_values(x: Node, axes: Sequence[int], name: str) -> None:
    if builtins.any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(
            f"{name} of a zero-size array has no value: shape {x.shape} is empty along axes {tuple(axes)}."
        )


def _locate(x: Node, axes: Sequence[int], largest: bool, skip_nan: bool) -> tuple[Node, ...]:
    """The extreme over `axes`, none of them empty, and its flat position among them."""
    if not axes:
        return _locate(graph.reshape(x, (*x.shape, 1)), [x.ndim], largest, skip_nan)
    sizes = [x.shape[axis] for axis in axes]
    strides = tuple(math.prod(sizes[i + 1 :]) for i in range(len(sizes)))
    return graph.apply_many(
        ArgExtreme(largest, skip_nan, strides),
        [x, *(graph.iota((size,)) for size in sizes)],
        [range(x.ndim), *([axis] for axis in axes)],
        kept_axes(x, axes),
        [x.dtype, np.int64],
    )


def _extremes(name: str, largest: bool, skip_nan: bool, summary: str) -> Any:
    def function(
        a: Operand,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Node:
        refuse_out(out)
        x = as_node(a)
        axes, skip = reduced_axes(x, axis), skip_nan and is_inexact(x.dtype)
        if initial is None:
            _require_values(x, axes, name)
            if where is not True:
                raise ValueError(f"{name} has no identity, so where= needs initial= too.")
        x = _filled(x, where, np.nan if skip else worst(x.dtype, largest))
        if x.dtype.kind != "c":
            result = _fold(Extreme(largest, skip), [x], axes, False, x.dtype)
        elif x.size:
            result = _locate(x, axes, largest, skip)[0]
        else:
            shape = tuple(x.shape[axis] for axis in kept_axes(x, axes))
            result = graph.broadcast(graph.constant(worst(x.dtype, largest)), shape)
        if initial is not None:
            pairs: tuple[Any, Any] = (np.fmin, np.fmax) if skip else (np.minimum, np.maximum)
            result = ufunc(pairs[largest], result, _initial(initial, x.dtype))
        return with_kept_dims(result, x, axes, keepdims)

    return named(function, name, summary)


def _positions(name: str, largest: bool, skip_nan: bool, summary: str) -> Any:
    def function(a: Operand, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Node:
        refuse_out(out)
        x = as_node(a)
        axes = reduced_axes(x, axis if axis is None else normalize_axis_index(axis, x.ndim or 1))
        _require_values(x, axes, name)
        skip = skip_nan and is_inexact(x.dtype)
        position = _locate(x, axes, largest, skip)[1]
        if skip:
            # A kernel cannot raise, but a gather checks its positions when it is read.
            complaint = f"All-NaN slice encountered in {name}. Leave out such lanes, or fill them first."
            valid = graph.source(CheckedIotaReader(math.prod(x.shape[i] for i in axes), complaint))
            found = graph.gather(valid, graph.reshape(position, [position.size]), 0)
            position = graph.reshape(found, position.shape)
        return with_kept_dims(position, x, axes, keepdims)

    return named(function, name, summary)


def named(function: Any, name: str, summary: str) -> Any:
    """One of a family of functions that share their code, under its own name."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


mean = _means("mean", skip_nan=False, summary="The mean over `axis`. Values are added in 64 bits.")
nanmean = _means("nanmean", skip_nan=True, summary="`mean`, leaving out NaN.")
var = _variances("var", root=False, skip_nan=False, summary="The variance over `axis`, in one pass.")
std = _variances("std", root=True, skip_nan=False, summary="The standard deviation over `axis`, in one pass.")
nanvar = _variances("nanvar", root=False, skip_nan=True, summary="`var`, leaving out NaN.")
nanstd = _variances("nanstd", root=True, skip_nan=True, summary="`std`, leaving out NaN.")
max = _extremes("max", largest=True, skip_nan=False, summary="The greatest value along `axis`; NaN wins.")
min = _extremes("min", largest=False, skip_nan=False, summary="The least value along `axis`; NaN wins.")
nanmax = _extremes("nanmax", largest=True, skip_nan=True, summary="`max`, leaving out NaN.")
nanmin = _extremes("nanmin", largest=False, skip_nan=True, summary="`min`, leaving out NaN.")
argmax = _positions("argmax", largest=True, skip_nan=False, summary="The position of the first `max`.")
argmin = _positions("argmin", largest=False, skip_nan=False, summary="The position of the first `min`.")
nanargmax = _positions("nanargmax", largest=True, skip_nan=True, summary="`argmax`, leaving out NaN.")
nanargmin = _positions("nanargmin", largest=False, skip_nan=True, summary="`argmin`, leaving out NaN.")


def ptp(a: Operand, axis: Axes = None, out: None = None, keepdims: bool = False) -> Node:
    """`max` minus `min`."""
    x = as_node(a)
    return ufunc(np.subtract, max(x, axis, out, keepdims), min(x, axis, out, keepdims))


def average(
    a: Operand, axis: Axes = None, weights: Operand = None, returned: bool = False, *, keepdims: bool = False
) -> Node | tuple[Node, Node]:
    """The weighted mean over `axis`, and with `returned` the sum of the weights too."""
    x = as_node(a)
    axes = reduced_axes(x, axis)
    if weights is None:
        result = mean(x, axes, keepdims=keepdims)
        scale = graph.constant(math.prod(x.shape[axis] for axis in axes), result.dtype)
        return (result, graph.broadcast(scale, result.shape)) if returned else result
    given = as_node(weights)
    places = tuple(range(x.ndim))
    if given.shape != x.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        places = normalize_axis_tuple(axis, x.ndim)
        if given.shape != tuple(x.shape[place] for place in places):
            raise ValueError(
                f"weights has shape {given.shape}, which is not that of a along the axes {places}."
            )
    if isinstance(weights, list | tuple | np.ndarray):
        summed = tuple(i for i, place in enumerate(places) if place in axes)
        if np.any(np.sum(weights, summed) == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    dtype = np.result_type(x.dtype, given.dtype, *(() if is_inexact(x.dtype) else (np.float64,)))
    shape = [size if axis in places else 1 for axis, size in enumerate(x.shape)]
    given = graph.view(cast(given, dtype), places, shape)
    scale = sum(given, axes, keepdims=keepdims)
    result = ufunc(np.divide, sum(ufunc(np.multiply, cast(x, dtype), given), axes, keepdims=keepdims), scale)
    return (result, graph.broadcast(scale, result.shape)) if returned else result
