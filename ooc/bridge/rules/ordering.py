"""The rule for `sort`: a lane in one piece if it fits, and otherwise in four passes over pieces that do.

The passes are those of columnsort (Leighton, "Tight bounds on the complexity of parallel sorting"). Which
elements each one compares does not depend on their values, so they are an ordinary graph.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import lax

from ooc import graph
from ooc.blocks.boxes import ceil_div
from ooc.blocks.dtypes import is_inexact
from ooc.bridge.equations import Equation, Rule
from ooc.bridge.rules.moves import padded
from ooc.bridge.rules.pointwise import Primitive, add, each
from ooc.graph import Node
from ooc.jobs.deferred import Procedure, Request, deferred, either
from ooc.kernel import Elementwise, Map, Results, Tile
from ooc.ops.core import cast
from ooc.ops.elementwise import ufunc
from ooc.ops.movement import shapes
from ooc.ops.ordering import sorting
from ooc.ops.reductions.extremes import worst
from ooc.ops.reductions.folds import elements
from ooc.work import Work

# A stage holds a lane several times: read ahead, in the kernel, and waiting to be written. One that sorts
# a piece also gathers it from many others.
_LANE_COPIES, _PIECE_COPIES = 12, 15
# No budget is too small for this many elements, and columnsort needs at least as many.
_SHORT_LANE = 64
_POSITION_BITS = 31


@dataclass(frozen=True)
class SortTogether(Map):
    """JAX's stable sort of several arrays by the first few of them."""

    axis: int
    keys: int

    @property
    def name(self) -> str:
        return "sort"

    def work(self, tile: Tile) -> Work:
        return Work(comparisons=4 * sorting.comparisons(elements(tile), tile.shape[self.axis]))

    def scratch(self, tile: Tile) -> int:
        return elements(tile) * sum(dtype.itemsize for dtype in tile.dtypes)

    def __call__(self, tile: Tile, *operands: jax.Array) -> Results:
        return lax.sort(operands, self.axis, num_keys=self.keys)


@dataclass(frozen=True)
class Deal(Map):
    """Deals each lane out to the result's last axis but one, as cards are dealt to players."""

    def __call__(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        *lanes, hands, cards = tile.shape
        return operands[0].reshape(*lanes, cards, hands).swapaxes(-1, -2)


def _in_order(x: Node, longest: int) -> Node:
    """Real values sorted along the last axis, by kernels that take at most `longest` of them."""
    *lanes, n = x.shape
    if n <= longest:
        return sorting.sort(x)
    # The proof needs pieces of at least 2 (count - 1)² elements. Any that are too long are split again.
    count = min(ceil_div(n, longest // 2), math.floor((n / 2) ** (1 / 3)))
    length = ceil_div(n, 2 * count**2) * 2 * count
    last = graph.constant(np.nan if is_inexact(x.dtype) else worst(x.dtype, largest=False), x.dtype)
    x = padded(x, last, [*[(0, 0, 0)] * len(lanes), (0, count * length - n, 0)])

    def in_pieces(x: Node) -> Node:
        return _in_order(graph.reshape(x, (*lanes, x.size // math.prod(lanes) // length, length)), longest)

    def exchanged(x: Node) -> Node:
        """Piece i gives its part j to piece j."""
        return shapes.swapaxes(graph.reshape(x, (*lanes, count, count, length // count)), -2, -3)

    x = in_pieces(x)
    if length <= longest:
        axes, sizes = range(x.ndim - 1), {"hand": count, "card": length // count}
        x = graph.apply(Deal(), [x], [[*axes, "lane"]], [*axes, *sizes], x.dtype, sizes=sizes)
    else:
        x = shapes.swapaxes(graph.reshape(x, (*lanes, count, length // count, count)), -1, -2)
    x = graph.reshape(in_pieces(exchanged(in_pieces(exchanged(x)))), (*lanes, count * length))
    # Now no element is more than half a piece from its place.
    edges = slice(length // 2), slice(length // 2, -length // 2), slice(-length // 2, None)
    start, middle, end = (shapes.along(x, len(lanes), edge) for edge in edges)
    x = graph.concat([start, graph.reshape(in_pieces(middle), middle.shape), end], len(lanes), x.dtype)
    return shapes.along(x, len(lanes), slice(n))


@dataclass(frozen=True)
class KeyAndPosition(Elementwise):
    """An integer that sorts by 32 bits of a key, from bit `shift` up, and then by position."""

    shift: int

    def __call__(self, *operands: jax.Array) -> jax.Array:
        key, position = sorting.order_key(operands[0]), operands[1]
        if key.dtype.itemsize == 8:
            key = key >> 32 if self.shift else key & 0xFFFFFFFF
        return key.astype(np.int64) << _POSITION_BITS | position


def _taken(x: Node, positions: Node) -> Node:
    """Along the last axis, which is the only one but for at most one of lanes."""
    if x.ndim > 1:
        positions = add(positions, ufunc(np.multiply, graph.iota(x.shape), x.shape[1]))
    return graph.reshape(graph.gather(shapes.ravel(x), shapes.ravel(positions), 0), x.shape)


def _order(keys: Sequence[Node], longest: int) -> Node:
    """The positions that sort the keys: stable sorts by one word after another, the least weighty first."""
    order, mask = None, graph.constant(2**_POSITION_BITS - 1, np.int64)
    for key in reversed(keys):
        real = np.zeros((), key.dtype).real.dtype
        parts = [each(Primitive(p), [key], real) for p in ("imag", "real")] if real != key.dtype else [key]
        for part, shift in ((part, shift) for part in parts for shift in range(0, 8 * real.itemsize, 32)):
            operands = [part if order is None else _taken(part, order), graph.iota(key.shape, key.ndim - 1)]
            packed = _in_order(each(KeyAndPosition(shift), operands, np.int64), longest)
            found = each(Primitive("and"), [packed, mask], np.int64)
            order = found if order is None else _taken(order, found)
    assert order is not None
    return order


class _LongSort(Procedure):
    """It runs no job. The passes are a procedure only because the budget decides how long a piece is."""

    name = "sort"

    def __init__(self, axis: int, keys: int) -> None:
        self.axis, self.keys, self.fingerprint = axis, keys, f"sort along {axis} by {keys}"

    def expand(self, request: Request) -> dict[Node, Node]:
        shape = shapes.swapaxes(request.operands[0], self.axis, -1).shape
        lanes = [math.prod(shape[:-1])] * (math.prod(shape[:-1]) > 1)
        given = [
            graph.reshape(shapes.swapaxes(x, self.axis, -1), (*lanes, shape[-1])) for x in request.operands
        ]
        alone = len(given) == 1 and given[0].dtype.kind != "c"
        itemsize = max(given[0].dtype.itemsize, 4) if alone else 8
        longest = max(request.working_memory() // _PIECE_COPIES // itemsize, _SHORT_LANE)
        if alone:
            results = [_in_order(given[0], longest)]
        else:
            order = _order(given[: self.keys], longest)
            counting = graph.iota(order.shape, order.ndim - 1)
            results = [cast(order, x.dtype) if _counts(x, counting) else _taken(x, order) for x in given]
        return {
            node: shapes.swapaxes(graph.reshape(results[i], shape), self.axis, -1)
            for i, node in request.wanted.items()
        }


def _counts(x: Node, counting: Node) -> bool:
    """Whether `x` is the positions themselves, as in `argsort`."""
    inner, axes = graph.unview(counting)
    return x == graph.view(cast(inner, x.dtype), axes, x.shape)


def _sort(equation: Equation, *operands: Node) -> Sequence[Node]:
    axis, keys, axes = (
        int(equation.params["dimension"]),
        int(equation.params["num_keys"]),
        range(operands[0].ndim),
    )
    dtypes, length = [x.dtype for x in operands], operands[0].shape[axis]
    whole = graph.apply_many(
        SortTogether(axis, keys), operands, [axes] * len(operands), axes, dtypes, whole=[axis]
    )
    if length <= _SHORT_LANE or (len(operands) > 1 and length > 2**_POSITION_BITS):
        return whole
    needed = _LANE_COPIES * length * sum(dtype.itemsize for dtype in dtypes)
    in_passes = deferred(_LongSort(axis, keys), operands, [(x.shape, x.dtype) for x in operands])
    return [either(needed, *pair) for pair in zip(whole, in_passes, strict=True)]


RULES: dict[str, Rule] = {"sort": _sort}
