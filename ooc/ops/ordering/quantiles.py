"""Medians and quantiles, read off sorted lanes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ooc import graph
from ooc.blocks.dtypes import BEYOND_NUMPY, is_inexact
from ooc.graph import Node
from ooc.kernel import Tile
from ooc.ops.core import Operand, as_node, holds_nodes
from ooc.ops.ordering.sorting import Sorting, sorted_along
from ooc.ops.reductions.folds import elements
from ooc.ops.reductions.functions import Axes, kept_axes, named, reduced_axes, refuse_out
from ooc.ops.sealing import plus_zero, sealed
from ooc.transposing import transposed

# Hyndman and Fan's alpha and beta.
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS = {"lower": jnp.floor, "higher": jnp.ceil, "nearest": jnp.round}


def _place(method: str, n: jax.Array, q: jax.Array) -> tuple[jax.Array, Any]:
    """The position below quantile `q` of `n` sorted values, and the weight of the next, if it has any."""
    if method in _ROUNDINGS:
        return _ROUNDINGS[method]((n - 1) * q), None
    # The maximum keeps the product from being fused with what follows. Rounded differently from NumPy's,
    # it would pick another element.
    rank = jnp.maximum(n * q, 0)
    if method == "inverted_cdf":
        return jnp.ceil(rank) - 1, None
    if method == "closest_observation":
        return jnp.round(rank) - 1, None
    if method == "averaged_inverted_cdf":
        return jnp.floor(rank) - 1, jnp.where(rank == jnp.floor(rank), 0.5, 1)
    if method in _CONTINUOUS:
        alpha, beta = _CONTINUOUS[method]
        index = rank + (alpha + q * (1 - alpha - beta)) - 1
    else:
        index = jnp.maximum((n - 1) * q, 0)
    weight = index - jnp.floor(index)
    return jnp.floor(index), jnp.where(weight > 0, 0.5, 0) if method == "midpoint" else weight


@dataclass(frozen=True)
class Quantile(Sorting):
    """Operands are the values and a vector of quantiles, whose axis leads the result."""

    method: str
    skip_nan: bool
    dtype: np.dtype

    @property
    def name(self) -> str:
        return self.with_route("median" if self.method == "median" else "quantile")

    def lane(self, tile: Tile) -> int:
        return math.prod(tile.sizes[tile.ndim :])

    def scratch(self, tile: Tile) -> int:
        return elements(tile) * (4 * tile.dtypes[0].itemsize + 5) + 48 * math.prod(tile.shape)

    def __call__(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        x, q = operands
        order = np.argsort(tile.labels[0]).tolist()
        lanes = transposed(x, order, tile.platform).reshape(*tile.shape[1:], -1)
        lanes = sorted_along(lanes, lanes.ndim - 1, in_numpy=self.in_numpy)
        # NaN comes last, so only a lane that is to go without them needs a count.
        missing = jnp.isnan(lanes if self.skip_nan else lanes[..., -1:]).sum(-1, np.int32, keepdims=True)
        n = (lanes.shape[-1] - missing).astype(np.float64)
        position, weight = _place(self.method, n, q)

        def at(index: jax.Array) -> jax.Array:
            return jnp.take_along_axis(lanes, jnp.clip(index, 0, jnp.maximum(n - 1, 0)).astype(np.int64), -1)

        result = at(position)
        if weight is not None:
            wide = np.complex128 if x.dtype.kind == "c" else np.float64
            low, high = result.astype(wide), at(position + 1).astype(wide)
            if self.method == "median":
                result = plus_zero(jnp.where(weight > 0, (low + high) / 2, low))
            else:
                gap = high - low
                result = jnp.where(
                    weight < 0.5, low + sealed(gap * weight), high - sealed(gap * (1 - weight))
                )
        if is_inexact(x.dtype) and not self.skip_nan:
            result = jnp.where(missing > 0, np.nan, result)
        return jnp.moveaxis(result.astype(self.dtype), -1, 0)


def _quantiles(x: Node, q: np.ndarray, axis: Axes, keepdims: bool, kernel: Quantile) -> Node:
    axes = reduced_axes(x, axis)
    kept = kept_axes(x, axes)
    shape = q.shape + tuple(
        1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i in kept
    )
    if not x.size:
        return graph.broadcast(
            graph.constant(np.nan, kernel.dtype if is_inexact(kernel.dtype) else float), shape
        )
    operands = [x, graph.constant(q.flatten())]
    result = graph.apply(kernel, operands, [range(x.ndim), "q"], ["q", *kept], kernel.dtype, whole="q")
    return graph.reshape(result, shape)


def _medians(name: str, skip_nan: bool, summary: str) -> Any:
    def function(
        a: Operand, axis: Axes = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Node:
        refuse_out(out)
        x = as_node(a)
        kernel = Quantile("median", skip_nan, x.dtype if is_inexact(x.dtype) else np.dtype(np.float64))
        return _quantiles(x, np.array(0.5), axis, keepdims, kernel)

    return named(function, name, summary)


def _fractions(name: str, full_scale: int, skip_nan: bool, summary: str) -> Any:
    def function(
        a: Operand,
        q: Any,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Node:
        refuse_out(out)
        x = as_node(a)
        if holds_nodes(q):
            raise TypeError(f"The q of {name} cannot be lazy. Pass q.compute().")
        # NumPy checks q, the method and the type, and says what type the result has.
        sample = np.ones(2, np.float32 if x.dtype in BEYOND_NUMPY else x.dtype)
        dtype = np.asarray(getattr(np, name)(sample, q, method=method)).dtype
        kernel = Quantile(method, skip_nan, x.dtype if dtype == sample.dtype else dtype)
        return _quantiles(x, np.asarray(np.asarray(q, np.float64) / full_scale), axis, keepdims, kernel)

    return named(function, name, summary)


median = _medians("median", skip_nan=False, summary="The median over `axis`. One lane has to fit the budget.")
nanmedian = _medians("nanmedian", skip_nan=True, summary="`median`, leaving out NaN.")
quantile = _fractions("quantile", 1, skip_nan=False, summary="Quantiles over `axis`. One lane has to fit.")
nanquantile = _fractions("nanquantile", 1, skip_nan=True, summary="`quantile`, leaving out NaN.")
percentile = _fractions("percentile", 100, skip_nan=False, summary="`quantile`, with `q` from 0 to 100.")
nanpercentile = _fractions("nanpercentile", 100, skip_nan=True, summary="`percentile`, leaving out NaN.")
