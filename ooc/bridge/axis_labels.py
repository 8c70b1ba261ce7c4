"""Along which axes each primitive works independently, as labels in the manner of einsum.

Axes with one label are one batch axis: a part of the results along it needs the same part of the operands,
and nothing else. None marks an axis that the primitive needs whole. An axis of length 1 may have any label.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ooc.bridge.equations import Equation, values_of

# For each operand and then each result, the label of each axis.
AxisLabels = list[Sequence[Hashable]]

ELEMENTWISE = """
    abs acos acosh acospi add and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil clamp clz complex conj cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mul ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan
    tanh tanpi xor zeta
"""
IDENTITIES = "copy device_put name optimization_barrier reshard sharding_constraint stop_gradient"
# Elementwise too, but for axes at the end that only some operands or results have.
_OVER_LEADING_AXES = "bitcast_convert_type random_bits random_split random_unwrap random_wrap"
_ALSO_ELEMENTWISE = """
    add_any convert_element_type empty mulhi random_clone random_fold_in random_gamma_grad random_seed
    threefry2x32
"""
_OF_MATRICES = """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd symmetric_product
    tridiagonal
"""
_REDUCTIONS = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
POOLS = """
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add
"""


def has_labels(equation: Equation) -> bool:
    return equation.primitive.name in _RULES


def labels_of(equation: Equation) -> AxisLabels:
    if rule := _RULES.get(equation.primitive.name):
        return rule(equation)
    return [[None] * len(shape) for shape in _shapes(equation)]


def _shapes(equation: Equation) -> list[tuple[int, ...]]:
    return [getattr(aval, "shape", ()) for aval in values_of(equation)]


def _except(equation: Equation, whole: Iterable[int]) -> AxisLabels:
    """For a primitive that leaves each axis in its place."""
    whole = set(whole)
    return [[None if axis in whole else axis for axis in range(len(shape))] for shape in _shapes(equation)]


def _leading(equation: Equation, count: int) -> AxisLabels:
    return _except(equation, range(count, max(map(len, _shapes(equation)))))


def _elementwise(equation: Equation) -> AxisLabels:
    return _except(equation, ())


def _over_leading_axes(equation: Equation) -> AxisLabels:
    return _leading(equation, min(map(len, _shapes(equation))))


def _but_last(count: int, equation: Equation) -> AxisLabels:
    return _leading(equation, len(_shapes(equation)[0]) - count)


def _along(parameter: str, equation: Equation) -> AxisLabels:
    return _except(equation, [equation.params.get(parameter, -1) % len(_shapes(equation)[0])])


def _identity(equation: Equation) -> AxisLabels:
    count = len(equation.invars)
    return [[(i % count, axis) for axis in range(len(shape))] for i, shape in enumerate(_shapes(equation))]


def _where_lengths_agree(equation: Equation) -> AxisLabels:
    lengths = zip(*filter(None, _shapes(equation)), strict=True)
    return _except(equation, [axis for axis, each in enumerate(lengths) if len(set(each)) > 1])


def _without(parameter: str, equation: Equation) -> AxisLabels:
    """For a primitive whose operands have axes that its results lack, or the other way round."""
    shapes, axes = _shapes(equation), equation.params[parameter]
    rank, lacked = max(map(len, shapes)), set(axes if isinstance(axes, Iterable) else [axes])
    long = [None if axis in lacked else axis for axis in range(rank)]
    short = [axis for axis in long if axis is not None]
    return [long if len(shape) == rank else short[: len(shape)] for shape in shapes]


def _reshape(equation: Equation) -> AxisLabels:
    old, new = _shapes(equation)
    if equation.params["dimensions"] is not None:
        return [[None] * len(old), [None] * len(new)]
    # An axis stays itself if it keeps its length, and the number of elements before it.
    sides = [[(math.prod(shape[:axis]), n) for axis, n in enumerate(shape)] for shape in (old, new)]
    return [[axis if axis in sides[0] and axis in sides[1] else None for axis in side] for side in sides]


def _dot_general(equation: Equation) -> AxisLabels:
    sides: list[list[Any]] = []
    summed, batch = equation.params["dimension_numbers"]
    for side, shape in enumerate(_shapes(equation)[:2]):
        shared = {axis: i for i, axis in enumerate(batch[side])} | dict.fromkeys(summed[side])
        sides.append([shared.get(axis, (side, axis)) for axis in range(len(shape))])
    own = [label for side in sides for label in side if isinstance(label, tuple)]
    return [*sides, [*range(len(batch[0])), *own]]


def _windows(shape: Sequence[int], batch: int, windows: Sequence[int], numbers: Any) -> AxisLabels:
    """The labels of a gather's operand, indices and result, which are a scatter's too."""
    window_axes, collapsed, indexed, lanes, lane_axes = ([int(n) for n in field] for field in numbers)
    spanned = [axis for axis in range(len(shape)) if axis not in (*collapsed, *lanes)]
    operand: dict[int, Hashable] = dict(zip(lanes, lane_axes, strict=True))
    others = [axis for axis in range(len(windows)) if axis not in window_axes]
    result: dict[int, Hashable] = dict(zip(others, range(batch), strict=True))
    for axis, place in zip(spanned, window_axes, strict=True):
        if axis not in indexed and shape[axis] == windows[place]:
            operand[axis] = result[place] = "row", axis
    return [
        [operand.get(axis) for axis in range(len(shape))],
        [*range(batch), None],
        [result.get(axis) for axis in range(len(windows))],
    ]


def _gather(equation: Equation) -> AxisLabels:
    x, indices, result = _shapes(equation)
    return _windows(x, len(indices) - 1, result, equation.params["dimension_numbers"])


def _scatter(equation: Equation) -> AxisLabels:
    x, indices, updates, _ = _shapes(equation)
    table, *others = _windows(x, len(indices) - 1, updates, equation.params["dimension_numbers"])
    return [table, *([label if label in table else None for label in axes] for axes in others), table]


def _triangular_solve(equation: Equation) -> AxisLabels:
    a, *_ = _but_last(2, equation)
    b = [*a[:-2], *([None, "vector"] if equation.params["left_side"] else ["vector", None])]
    return [a, b, b]


def _convolution(equation: Equation) -> AxisLabels:
    p = equation.params
    example = "example" if p["batch_group_count"] == 1 else None
    feature = "feature" if p["batch_group_count"] == p["feature_group_count"] == 1 else None
    roles = [example, None], [feature, None], [example, feature]
    return [
        [dict(zip(order, role, strict=False)).get(axis) for axis in range(len(order))]
        for order, role in zip(p["dimension_numbers"], roles, strict=True)
    ]


def _pool(equation: Equation) -> AxisLabels:
    p = equation.params
    steps = [p[name] for name in ("window_dimensions", "window_strides", "base_dilation") if name in p]
    pooled = [any(p["padding"][axis]) or any(s[axis] != 1 for s in steps) for axis in range(len(steps[0]))]
    return _except(equation, [axis for axis, yes in enumerate(pooled) if yes])


def _each(names: str, rule: Callable[[Equation], AxisLabels]) -> dict[str, Callable[[Equation], AxisLabels]]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[[Equation], AxisLabels]] = {
    **_each(f"{ELEMENTWISE} {_ALSO_ELEMENTWISE}", _elementwise),
    **_each(IDENTITIES, _identity),
    **_each(_OVER_LEADING_AXES, _over_leading_axes),
    **_each(_OF_MATRICES, functools.partial(_but_last, 2)),
    **_each(_REDUCTIONS, functools.partial(_without, "axes")),
    **_each(POOLS, _pool),
    **_each("lu_pivots_to_permutation tridiagonal_solve", functools.partial(_but_last, 1)),
    **_each("cumlogsumexp cummax cummin cumprod cumsum split top_k", functools.partial(_along, "axis")),
    **_each("concatenate sort", functools.partial(_along, "dimension")),
    **_each("dynamic_slice dynamic_update_slice slice tile", _where_lengths_agree),
    **_each("reduce squeeze", functools.partial(_without, "dimensions")),
    **_each("stack unstack", functools.partial(_without, "axis")),
    **_each("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _scatter),
    "approx_top_k": functools.partial(_along, "reduction_dimension"),
    "broadcast_in_dim": lambda e: [e.params["broadcast_dimensions"], range(len(e.params["shape"]))],
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "fft": lambda e: _but_last(len(e.params["fft_lengths"]), e),
    "gather": _gather,
    "iota": lambda e: _except(e, [e.params["dimension"]]),
    "pad": lambda e: _except(e, [axis for axis, pads in enumerate(e.params["padding_config"]) if any(pads)]),
    "reshape": _reshape,
    "rev": lambda e: _except(e, e.params["dimensions"]),
    "transpose": lambda e: [range(len(e.params["permutation"])), e.params["permutation"]],
    "triangular_solve": _triangular_solve,
}
