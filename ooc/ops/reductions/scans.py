"""Running sums and products, and differences."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ooc import graph
from ooc.blocks.dtypes import is_inexact
from ooc.graph import Node
from ooc.kernel import Scan, State, Tile
from ooc.ops.core import Operand, as_node, cast
from ooc.ops.elementwise import ufunc, where
from ooc.ops.reductions.folds import accumulator, elements
from ooc.ops.reductions.functions import Type, narrowed, refuse_out, total_type, without_nan
from ooc.work import Work

# So many lanes are scanned side by side, so that one addition need not wait for the one before.
_SIDE_BY_SIDE = 8


def _identity(multiply: bool, dtype: np.dtype) -> np.ndarray:
    """What leaves the first element as it is. For a sum that is -0, since 0 + -0 is 0."""
    return np.array(1 if multiply else complex(-0.0, -0.0) if dtype.kind == "c" else -0.0).astype(dtype)


def _along_inner_axis(
    advance: Callable, carry: jax.Array, x: jax.Array, axis: int, dtype: np.dtype
) -> tuple[State, jax.Array]:
    """`lax.scan` along an axis that is not the first, without moving it there (benchmark: tall-cumsum).

    Where a step takes only a few adjacent elements from each row, it goes through a few rows at a time.
    Going down all of them would take each element from another cache line.
    """
    width = math.prod(x.shape[axis + 1 :])
    rows, before = x.reshape(-1, x.shape[axis], width), carry.reshape(-1, 1, width)
    count = len(rows) if width > 2 * _SIDE_BY_SIDE else min(len(rows), max(_SIDE_BY_SIDE // width, 1))
    read = functools.partial(lax.dynamic_slice, slice_sizes=(count, 1, width), allow_negative_indices=False)
    write = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)

    def scan_group(group: jax.Array, done: State) -> State:
        # A last group that would stick out is moved back inside, and repeats a few rows.
        first = group * count

        def take_column(column: jax.Array, state: State) -> State:
            running, values = advance(state[0], read(rows, (first, column, 0)))
            return running, write(state[1], values, (first, column, 0))

        running, result = lax.fori_loop(0, rows.shape[1], take_column, (read(before, (first, 0, 0)), done[1]))
        return write(done[0], running, (first, 0, 0)), result

    empty = lax.empty(before.shape, before.dtype), lax.empty(rows.shape, dtype)
    after, result = lax.fori_loop(0, -(-len(rows) // count), scan_group, empty)
    return after.reshape(carry.shape), result.reshape(x.shape)


@dataclass(frozen=True)
class Cumulative(Scan):
    dtype: np.dtype
    multiply: bool

    any_rank = True

    @property
    def name(self) -> str:
        return "cumprod" if self.multiply else "cumsum"

    def work(self, tile: Tile) -> Work:
        return Work(operations=40 * elements(tile))

    def scratch(self, tile: Tile) -> int:
        return 2 * elements(tile) * accumulator(self.dtype).itemsize

    def init(self, tile: Tile) -> State:
        shape = [size for label, size in enumerate(tile.shape) if label != tile.scanned]
        wide = accumulator(self.dtype)
        return jnp.full(shape, _identity(self.multiply, wide), wide)

    def step(self, tile: Tile, carry: State, *operands: jax.Array) -> tuple[State, jax.Array]:
        assert tile.scanned is not None
        join = jnp.multiply if self.multiply else jnp.add
        values = tile.align(operands[0], tile.labels[0])

        def advance(running: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            running = join(running, x.astype(running.dtype))
            return running, running.astype(self.dtype)

        as_stored = list(tile.labels[0]) == sorted(tile.labels[0])
        if tile.platform == "cpu" and as_stored and math.prod(tile.shape[: tile.scanned]) > 1 and values.size:
            return _along_inner_axis(advance, carry, values, tile.scanned, self.dtype)
        lanes = jnp.moveaxis(values, tile.scanned, 0)
        if tile.platform == "cpu":
            # A plain loop is many times faster there than XLA's parallel scan.
            carry, result = lax.scan(advance, carry, lanes)
        else:
            running = join(carry, lax.associative_scan(join, lanes.astype(carry.dtype)))
            carry, result = running[-1], running.astype(self.dtype)
        return carry, jnp.moveaxis(result, 0, tile.scanned)


def _scan(
    a: Operand, axis: int | None, dtype: Type, out: None, multiply: bool, initial: bool = False
) -> Node:
    refuse_out(out)
    x = as_node(a)
    if axis is None or x.ndim == 0:
        x = graph.reshape(x, [x.size])
    axis, dtype = normalize_axis_index(0 if axis is None else axis, x.ndim), total_type(x, dtype)
    x = narrowed(x, dtype)
    if initial:
        x = graph.concat([_slab(graph.constant(_identity(multiply, x.dtype)), x, axis), x], axis, x.dtype)
    labels = range(x.ndim)
    result = graph.apply(Cumulative(dtype, multiply), [x], [labels], labels, dtype, scanned=axis)
    if initial and not multiply and is_inexact(x.dtype):
        # The sum of nothing is 0, and not the -0 from which the others start.
        return where(ufunc(np.equal, graph.iota(x.shape, axis), 0), graph.constant(0, dtype), result)
    return result


def _slab(scalar: Node, x: Node, axis: int) -> Node:
    return graph.broadcast(scalar, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def cumsum(a: Operand, axis: int | None = None, dtype: Type = None, out: None = None) -> Node:
    """Running sums along `axis`, or of the flattened array. Floats are added in 64 bits."""
    return _scan(a, axis, dtype, out, multiply=False)


def cumprod(a: Operand, axis: int | None = None, dtype: Type = None, out: None = None) -> Node:
    """Running products along `axis`, or of the flattened array."""
    return _scan(a, axis, dtype, out, multiply=True)


def nancumsum(a: Operand, axis: int | None = None, dtype: Type = None, out: None = None) -> Node:
    """`cumsum`, with NaN counted as 0."""
    return cumsum(without_nan(a, 0), axis, dtype, out)


def nancumprod(a: Operand, axis: int | None = None, dtype: Type = None, out: None = None) -> Node:
    """`cumprod`, with NaN counted as 1."""
    return cumprod(without_nan(a, 1), axis, dtype, out)


def _unambiguous(x: Operand, axis: int | None) -> Node:
    x = as_node(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"The array has {x.ndim} axes, so the axis argument is required.")
    return x


def cumulative_sum(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: Type = None,
    out: None = None,
    include_initial: bool = False,
) -> Node:
    """The Array API's `cumsum`. With `include_initial` it starts with 0."""
    return _scan(_unambiguous(x, axis), axis, dtype, out, multiply=False, initial=include_initial)


def cumulative_prod(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: Type = None,
    out: None = None,
    include_initial: bool = False,
) -> Node:
    """The Array API's `cumprod`. With `include_initial` it starts with 1."""
    return _scan(_unambiguous(x, axis), axis, dtype, out, multiply=True, initial=include_initial)


def diff(a: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Node:
    """The `n`-th differences of neighbours along `axis`."""
    x = as_node(a)
    if operator.index(n) == 0:
        return x
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if x.ndim == 0:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, x.ndim)
    parts = [as_node(part) for part in (prepend, x, append) if part is not None]
    parts = [part if part.ndim else _slab(part, x, axis) for part in parts]
    for part in parts:
        if part.ndim != x.ndim or any(part.shape[i] != x.shape[i] for i in range(x.ndim) if i != axis):
            raise ValueError(f"diff cannot join shape {part.shape} to shape {x.shape} along axis {axis}.")
    dtype = np.result_type(*(part.dtype for part in parts))
    x = graph.concat(parts, axis, dtype) if len(parts) > 1 else cast(x, dtype)
    for _ in range(n):
        later, earlier = (
            graph.sliced(
                x, [range(size)[cut] if i == axis else range(size) for i, size in enumerate(x.shape)]
            )
            for cut in (slice(1, None), slice(-1))
        )
        x = ufunc(np.not_equal if dtype.kind == "b" else np.subtract, later, earlier)
    return x
