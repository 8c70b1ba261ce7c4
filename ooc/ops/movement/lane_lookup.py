"""Look positions up within each lane of an array, on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ooc import graph
from ooc.graph import Apply, Node
from ooc.kernel import Fold, Map, State, Tile
from ooc.ops.ordering.sorting import Sort
from ooc.ops.ordering.top_k import TopK
from ooc.ops.reductions.extremes import ArgExtreme
from ooc.work import Work

# Every tile of a lane meets all of that lane's positions, so lanes much longer than a tile are gathered.
_LONGEST_LANE = 2**18
# So are those of which less than one element in this many is wanted, since a gather reads only those.
_SPARSEST = 2**13


def _work(tile: Tile) -> Work:
    return Work(operations=15 * math.prod(tile.shape))


def _taken(x: jax.Array, positions: jax.Array, axis: int) -> jax.Array:
    # Padding may hold any position.
    return jnp.take_along_axis(x, positions, axis, mode="clip")


@dataclass(frozen=True)
class Permute(Map):
    """The lanes of the first operand, in the order of the second's. An iota marks their label."""

    any_rank = True

    def work(self, tile: Tile) -> Work:
        return _work(tile)

    def scratch(self, tile: Tile) -> int:
        return 8 * tile.ndim * math.prod(tile.shape)

    def __call__(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        x, positions = (tile.align(operands[i], tile.labels[i]) for i in range(2))
        return _taken(x, positions, tile.labels[2][0])


@dataclass(frozen=True)
class TakeInLanes(Fold):
    """The elements of each lane at its positions. The lane is folded; an iota tells where a tile starts."""

    name = "take"

    def work(self, tile: Tile) -> Work:
        return _work(tile)

    def scratch(self, tile: Tile) -> int:
        return 8 * (tile.ndim + 1) * math.prod(tile.shape)

    def init(self, tile: Tile) -> State:
        return jnp.zeros(tile.shape, tile.dtypes[0]), jnp.zeros(tile.shape, bool)

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        x, positions, iota = operands
        (lane,) = tile.labels[2]
        (axis,) = set(range(tile.ndim)) - set(tile.labels[0])
        x = tile.align(x, [axis if label == lane else label for label in tile.labels[0]])
        offsets = tile.align(positions, tile.labels[1]).astype(np.int64) - iota[0]
        return self.combine(state, (_taken(x, offsets, axis), (offsets >= 0) & (offsets < x.shape[axis])))

    def combine(self, first: State, second: State) -> State:
        return jnp.where(second[1], second[0], first[0]), first[1] | second[1]

    def finish(self, tile: Tile, state: State) -> jax.Array:
        return state[0]


def pays(length: int, count: int) -> bool:
    """Whether to look `count` positions up in lanes of that length, and not to gather them one by one."""
    return length <= min(_LONGEST_LANE, count * _SPARSEST)


def sorts_lanes(positions: Node, axis: int, length: int) -> bool:
    """Whether `positions` come from an `argsort` that has lanes of that length whole already."""
    made, places = graph.unmove(positions)[0], graph.unview(positions)[1]
    if not (isinstance(made, Apply) and isinstance(made.kernel, Sort) and made.kernel.positions):
        return False
    (lane,) = made.labels[1]
    same_rank = len(places) == made.ndim
    return same_rank and places[lane] == axis and made.sizes[lane] == positions.shape[axis] == length


def known_bound(positions: Node) -> float:
    """A number that the positions are known to stay under, none being negative. Infinite if there is none."""
    made = graph.unmove(positions)[0]
    if not isinstance(made, Apply):
        return math.inf
    kernel = made.kernel
    is_search = isinstance(kernel, TopK) or (isinstance(kernel, ArgExtreme) and not kernel.skip_nan)
    if (is_search and made.index == 1) or (isinstance(kernel, Sort) and kernel.positions):
        # Each of these kernels takes the values, and then an iota for each axis that it searches.
        return math.prod(iota.size for iota in made.operands[1:])
    return math.inf


def look_up(x: Node, positions: Node, axis: int, whole: bool) -> Node:
    """`take_along_axis`, for positions from 0 to the lanes' length, and operands whose other axes agree."""
    operands, labels = [x, positions, graph.iota((x.shape[axis],))], range(x.ndim)
    if whole:
        return graph.apply(Permute(), operands, [labels, labels, [axis]], labels, x.dtype, whole=[axis])
    lanes = ["lane" if label == axis else label for label in labels]
    return graph.apply(TakeInLanes(), operands, [lanes, labels, ["lane"]], labels, x.dtype)
