"""Sorting along an axis, and searching among sorted values."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ooc import graph
from ooc.blocks.dtypes import BFLOAT16, FLOAT8, is_inexact
from ooc.graph import Node
from ooc.kernel import Fold, Map, State, Tile
from ooc.ops import elementwise
from ooc.ops.core import Operand, as_node, cast
from ooc.ops.elementwise import ufunc
from ooc.ops.ordering import numpy_sort
from ooc.ops.reductions.extremes import worst
from ooc.ops.reductions.folds import elements
from ooc.ops.reductions.keys import from_keys, order_key, to_keys
from ooc.transposing import transposed
from ooc.work import Work

# Up to this many candidates, comparing with each is faster than bisection.
_FEW = 16


def sort_keys(x: jax.Array, descending: bool = False) -> list[jax.Array]:
    """Integer keys, most significant first, for NumPy's order. NaN comes last in both directions."""
    parts = [x.real, x.imag] if x.dtype.kind == "c" else [x]
    keys = [order_key(part) for part in parts]
    if descending:
        keys = [jnp.where(jnp.isnan(part), key, ~key) for part, key in zip(parts, keys, strict=True)]
    if x.dtype.kind == "c":
        keys.insert(0, 2 * jnp.isnan(x.real).astype(np.int8) + jnp.isnan(x.imag))
    return keys


def _along(axis: int, change: Callable[[jax.Array], jax.Array], keys: jax.Array) -> jax.Array:
    """`change`, which works on the rows of a tile on a CPU, along any axis."""
    order = [*range(axis), *range(axis + 1, keys.ndim), axis]
    return transposed(change(transposed(keys, order, "cpu")), np.argsort(order).tolist(), "cpu")


def sorted_along(x: jax.Array, axis: int, descending: bool = False, in_numpy: bool = False) -> jax.Array:
    if x.dtype.kind == "c":
        return lax.sort([*sort_keys(x, descending), x], axis, num_keys=3)[-1]
    if x.dtype in FLOAT8:
        # In some of these types the bits of the greatest key are a number, and not NaN.
        return sorted_along(x.astype(BFLOAT16), axis, descending, in_numpy).astype(x.dtype)
    # XLA sorts a lone array of integers about ten times faster than anything else.
    keys = to_keys(x, descending)
    keys = _along(axis, numpy_sort.sort, keys) if in_numpy else lax.sort(keys, axis)
    return from_keys(keys, x.dtype, descending)


def comparisons(count: int, lane: int) -> float:
    """The `Work.comparisons` of sorting `count` elements in lanes of that length."""
    return count * math.log2(lane + 1)


@dataclass(frozen=True)
class Sorting(Map):
    """A kernel that sorts the lanes of its first operand, in XLA or in NumPy."""

    in_numpy: bool = field(default=False, repr=False, kw_only=True)

    @abstractmethod
    def lane(self, tile: Tile) -> int:
        """How many elements are sorted together."""

    def with_route(self, name: str) -> str:
        return f"{name} (numpy)" if self.in_numpy else name

    def routed(self, tile: Tile, features: frozenset[str], may_call_python: bool) -> Sorting:
        return replace(self, in_numpy=may_call_python and numpy_sort.suits(tile, self.lane(tile)))

    @property
    def calls_python(self) -> bool:
        return self.in_numpy

    def work(self, tile: Tile) -> Work:
        count = comparisons(elements(tile), self.lane(tile))
        return Work(comparisons=count / numpy_sort.SPEED_UP if self.in_numpy else count)


@dataclass(frozen=True)
class Sort(Sorting):
    """A stable sort. The second operand is an iota along the lane, which marks its label."""

    descending: bool
    positions: bool

    any_rank = True

    @property
    def name(self) -> str:
        return self.with_route("argsort" if self.positions else "sort")

    def lane(self, tile: Tile) -> int:
        return tile.operand_shape(1)[0]

    def scratch(self, tile: Tile) -> int:
        return elements(tile) * (3 * tile.dtypes[0].itemsize + 16 * self.positions)

    def __call__(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        x, axis = tile.align(operands[0], tile.labels[0]), tile.labels[1][0]
        if not self.positions:
            return sorted_along(x, axis, self.descending, self.in_numpy)
        keys = sort_keys(x, self.descending)
        places = lax.broadcasted_iota(np.int64, x.shape, axis)
        if x.dtype.itemsize <= 4 and x.shape[axis] <= 2**31:
            both = keys[0].astype(np.int64) << 31 | places
            return sorted_along(both, axis, in_numpy=self.in_numpy) & (2**31 - 1)
        if self.in_numpy:
            signed = keys[0] ^ np.uint64(2**63) if x.dtype == np.uint64 else keys[0]
            return _along(axis, numpy_sort.argsort, signed.astype(np.int64))
        return lax.sort([*keys, places], axis, num_keys=len(keys))[-1]


def _sort(a: Operand, axis: int | None, kind: Any, order: None, stable: Any, kernel: Sort) -> Node:
    x = as_node(a)
    np.sort(np.empty(0), kind=kind, order=order, stable=stable)
    if axis is None or (x.ndim == 0 and kernel.positions):
        x = graph.reshape(x, [x.size])
    axis = normalize_axis_index(0 if axis is None else axis, x.ndim)
    operands, labels = [x, graph.iota((x.shape[axis],))], range(x.ndim)
    dtype = np.int64 if kernel.positions else x.dtype
    return graph.apply(kernel, operands, [labels, [axis]], labels, dtype, whole=[axis])


def sort(
    a: Operand,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Node:
    """The values in order along `axis`, NaN last. Always stable. One lane has to fit the budget."""
    return _sort(a, axis, kind, order, stable, Sort(bool(descending), positions=False))


def argsort(
    a: Operand,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Node:
    """The positions that `sort` takes its values from."""
    return _sort(a, axis, kind, order, stable, Sort(bool(descending), positions=True))


def _last(dtype: np.dtype) -> Any:
    """The value that sorts after all others."""
    if is_inexact(dtype):
        return complex(np.nan, np.nan) if dtype.kind == "c" else np.nan
    return worst(dtype, largest=False)


def bisect(table: jax.Array, values: jax.Array, side: str) -> jax.Array:
    if values.dtype.kind != "c":
        table, values = order_key(table), order_key(values)
    return jnp.searchsorted(table, values, side).astype(np.int64)


class _Lookup(Fold):
    """Looks the first operand's values up in the second, which is folded and so may be of any size."""

    any_rank = True

    def work(self, tile: Tile) -> Work:
        return Work(operations=30 * elements(tile) * math.log2(math.prod(tile.operand_shape(1)) + 2))

    def scratch(self, tile: Tile) -> int:
        width = tile.dtypes[0].itemsize
        return elements(tile) * (24 + 2 * width) + 4 * width * math.prod(tile.operand_shape(1))

    def combine(self, first: State, second: State) -> State:
        return first + second

    def finish(self, tile: Tile, state: State) -> jax.Array:
        return state


@dataclass(frozen=True)
class SearchSorted(_Lookup):
    side: str

    def init(self, tile: Tile) -> State:
        return jnp.zeros(tile.shape, np.int64)

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        values, table = tile.align(operands[0], tile.labels[0]), operands[1]
        before = bisect(tile.mask(table, _last(table.dtype), 1), values, self.side)
        return state + jnp.minimum(before, tile.count())


@dataclass(frozen=True)
class IsIn(_Lookup):
    invert: bool

    def work(self, tile: Tile) -> Work:
        count = math.prod(tile.operand_shape(1))
        return super().work(tile)._replace(comparisons=comparisons(count, count))

    def init(self, tile: Tile) -> State:
        return jnp.zeros(tile.shape, bool)

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        values, table = tile.align(operands[0], tile.labels[0]), operands[1]
        table = tile.mask(table, table.ravel()[0], 1).ravel()
        if table.size <= _FEW:
            return sum((values == table[i] for i in range(table.size)), state)
        table = sorted_along(table, 0)
        if table.dtype.kind == "c":
            # JAX bisects in an order of its own where one part is NaN.
            table = jnp.where(jnp.isnan(table), _last(table.dtype), table)
        return state | (table[jnp.minimum(bisect(table, values, "left"), table.size - 1)] == values)

    def finish(self, tile: Tile, state: State) -> jax.Array:
        return ~state if self.invert else state


def _look_up(kernel: _Lookup, values: Node, table: Node, dtype: Any) -> Node:
    common = np.result_type(values.dtype, table.dtype)
    labels: list[Sequence[int]] = [range(values.ndim), range(-table.ndim, 0)]
    return graph.apply(kernel, [cast(values, common), cast(table, common)], labels, labels[0], dtype)


def searchsorted(a: Operand, v: Operand, side: str = "left", sorter: Operand = None) -> Node:
    """Where each of `v` would go in the sorted vector `a`. Neither has to fit in memory."""
    table, values = as_node(a), as_node(v)
    if side not in ("left", "right"):
        raise ValueError(f"side={side!r} is unknown. Pass 'left' or 'right'.")
    if table.ndim != 1:
        raise ValueError(f"searchsorted looks in a vector, and a has shape {table.shape}.")
    if sorter is not None:
        sorter = as_node(sorter)
        if sorter.dtype.kind not in "iu":
            raise TypeError(f"sorter has dtype {sorter.dtype}. Pass integers.")
        if sorter.shape != table.shape:
            raise ValueError(f"sorter has shape {sorter.shape}, and a has shape {table.shape}.")
        table = graph.gather(table, sorter, 0)
    if not table.size:
        return graph.broadcast(graph.constant(0, np.int64), values.shape)
    return _look_up(SearchSorted(side), values, table, np.int64)


def isin(
    element: Operand,
    test_elements: Operand,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Node:
    """Whether each element is among `test_elements`. Neither has to fit in memory."""
    values, table = as_node(element), as_node(test_elements)
    if not table.size:
        return graph.broadcast(graph.constant(bool(invert)), values.shape)
    if {values.dtype.kind, table.dtype.kind} == {"i", "u"} and np.uint64 in (values.dtype, table.dtype):
        return _isin_mixed(values, table, bool(invert))
    return _look_up(IsIn(bool(invert)), values, table, bool)


def _isin_mixed(values: Node, table: Node, invert: bool) -> Node:
    """`isin` for uint64 against signed integers, whose common type, float64, would round them."""
    values, table = cast(values, np.int64), cast(table, np.int64)
    # As int64, whatever only one of the two types can hold is negative.
    found = _look_up(IsIn(invert), values, table, bool)
    return elementwise.where(ufunc(np.less, values, 0), invert, found)
