"""The best few values along an axis, found a tile at a time."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ooc import graph
from ooc.kernel import Fold, State, Tile
from ooc.ops.core import Operand, as_node
from ooc.ops.ordering.sorting import comparisons
from ooc.ops.reductions.extremes import NOWHERE
from ooc.ops.reductions.folds import elements
from ooc.ops.reductions.keys import mirror_negatives, order_key
from ooc.work import Work

# Up to this k, two rankings are merged by comparing all pairs, which is faster than XLA's sort.
_SHORT_RANKING = 48


class TopKResult(NamedTuple):
    values: Any
    indices: Any


def _least(dtype: np.dtype) -> np.integer:
    return dtype.type(np.iinfo(dtype).min)


def _greatest(keys: jax.Array, k: int) -> jax.Array:
    """Where the `k` greatest integers of each lane are; of equal ones, the first."""
    if keys.dtype.itemsize < 8:
        # XLA has a fast path for float32 alone. It orders bit patterns, so any 32-bit key can go through it.
        if keys.dtype == np.uint32:
            keys = lax.bitcast_convert_type(keys ^ np.uint32(2**31), np.int32)
        keys = lax.bitcast_convert_type(mirror_negatives(keys.astype(np.int32)), np.float32)
    return lax.top_k(keys, k)[1]


@dataclass(frozen=True)
class TopK(Fold):
    """Operands are the values and an iota along the folded axis. The result's last axis has length k."""

    largest: bool

    @property
    def name(self) -> str:
        return "top_k"

    def work(self, tile: Tile) -> Work:
        return Work(
            operations=15 * elements(tile),
            comparisons=comparisons(2 * math.prod(tile.shape), 2 * tile.shape[-1]),
        )

    def scratch(self, tile: Tile) -> int:
        width = max(tile.dtypes[0].itemsize, 4)
        pairs = 5 * tile.shape[-1] * (tile.shape[-1] <= _SHORT_RANKING)
        return 3 * width * elements(tile) + (4 * width + 24 + pairs) * math.prod(tile.shape)

    def init(self, tile: Tile) -> State:
        return jnp.zeros(tile.shape, tile.dtypes[0]), jnp.full(tile.shape, NOWHERE, np.int64)

    def _keys(self, x: jax.Array, real: Any) -> jax.Array:
        keys = order_key(x) if self.largest else ~order_key(x)
        return jnp.where(real, keys, _least(keys.dtype))

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        x = tile.align(operands[0], tile.labels[0], [*range(tile.ndim - 1), tile.ndim])
        length, count = x.shape[-1], tile.count()
        k = min(tile.shape[-1], length)
        places = jnp.broadcast_to(jnp.arange(length, dtype=np.int32), x.shape)
        # Flattening whatever is below the k-th best so far spares XLA most of its sorting.
        bar = self._keys(state[0][..., -1:], state[1][..., -1:] != NOWHERE)
        width = math.gcd(length, 1 << (math.isqrt(length // k).bit_length()))
        if width >= 4 and length >= 4 * k * width:
            # The best k values lie in the k blocks with the best maxima, and maxima are cheap.
            real = places < count if tile.ndim in tile.extents else True
            maxima = self._keys(x, real).reshape(*x.shape[:-1], -1, width).max(-1)
            maxima = jnp.where(maxima >= bar, maxima, _least(maxima.dtype))
            blocks = jnp.sort(_greatest(maxima, k), -1)[..., None]
            places = (blocks * width + jnp.arange(width, dtype=np.int32)).reshape(*x.shape[:-1], -1)
            x = jnp.take_along_axis(x.reshape(*maxima.shape, width), blocks, -2).reshape(places.shape)
        contends = (places < count) & (self._keys(x, True) >= bar)
        chosen = _greatest(self._keys(x, contends), k)
        values, places, contends = (jnp.take_along_axis(part, chosen, -1) for part in (x, places, contends))
        return self.combine(state, (values, jnp.where(contends, operands[1][places], NOWHERE)))

    def combine(self, first: State, second: State) -> State:
        values, positions = (jnp.concatenate(pair, -1) for pair in zip(first, second, strict=True))
        keys = self._keys(values, positions != NOWHERE)
        k = first[0].shape[-1]
        if k > _SHORT_RANKING:
            _, positions, values = lax.sort((~keys, positions, values), num_keys=2)
            return values[..., :k], positions[..., :k]
        ours, theirs = keys[..., :k, None], keys[..., None, k:]
        overtaken = (theirs > ours) | ((theirs == ours) & (second[1][..., None, :] < first[1][..., None]))
        slots = jnp.arange(k, dtype=np.int32)
        ranks = slots + overtaken.sum(-1, np.int32)
        taken = (ranks[..., None, :] < slots[:, None]).sum(-1, np.int32)
        chosen = jnp.where(jnp.take_along_axis(ranks, taken, -1) == slots, taken, k + slots - taken)
        return jnp.take_along_axis(values, chosen, -1), jnp.take_along_axis(positions, chosen, -1)

    def finish(self, tile: Tile, state: State) -> tuple[jax.Array, jax.Array]:
        return tuple(state)


def top_k(x: Operand, k: int, /, *, axis: int = -1, mode: str = "largest") -> TopKResult:
    """The `k` largest or "smallest" values along `axis` and their indices, best first.

    Of equal values the first comes first, and NaN counts as the greatest. No lane has to fit in memory.

    Args:
        x: An array of real numbers.
        k: How many values to keep, at most the length of `axis`.
        axis: The axis to search. In the results it has length `k`.
        mode: "largest" or "smallest".

    Example:
        >>> values, indices = ooc.top_k(ooc.asarray([3, 9, 1, 9]), 3)
        >>> values.tolist(), indices.tolist()
        ([9, 9, 3], [1, 3, 0])
    """
    x, k = as_node(x), operator.index(k)
    axis = normalize_axis_index(axis, x.ndim)
    if mode not in ("largest", "smallest"):
        raise ValueError(f'mode={mode!r} is unknown. Pass "largest" or "smallest".')
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k={k} is out of bounds: axis {axis} has length {x.shape[axis]}.")
    if x.dtype.kind == "c":
        raise TypeError(f"top_k cannot order {x.dtype} values. Pass abs(x) or x.real.")
    others = [i for i in range(x.ndim) if i != axis]
    results = graph.apply_many(
        TopK(mode == "largest"),
        [x, graph.iota((x.shape[axis],))],
        [range(x.ndim), [axis]],
        [*others, "k"],
        [x.dtype, np.int64],
        sizes={"k": k},
    )
    return TopKResult(*(graph.transpose(part, np.argsort([*others, axis]).tolist()) for part in results))
