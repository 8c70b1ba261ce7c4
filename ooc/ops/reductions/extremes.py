"""The kernels that find the least or greatest value, and where it stands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from ooc.blocks.dtypes import BFLOAT16, FLOAT8, is_inexact
from ooc.kernel import State, Tile
from ooc.ops.reductions.folds import Reduction, as_result, elements, over_rows, row_by_row
from ooc.ops.reductions.keys import from_keys, order_key, to_keys
from ooc.work import Work

NOWHERE = np.iinfo(np.int64).max
_FLOATS = (np.float16, BFLOAT16, np.float32, np.float64)
# On a shorter row, setting up the vector registers takes longer than they save.
_SHORTEST_ROW = 32


def worst(dtype: np.dtype, largest: bool) -> Any:
    """The value that beats no other in a search for the largest, or the smallest."""
    if dtype.kind == "b":
        return not largest
    if not is_inexact(dtype):
        return dtype.type(np.iinfo(dtype).min if largest else np.iinfo(dtype).max)
    if dtype in FLOAT8 and not np.isinf(dtype.type(np.inf)):
        return ml_dtypes.finfo(dtype).min if largest else ml_dtypes.finfo(dtype).max
    bound = -np.inf if largest else np.inf
    return dtype.type(complex(bound, bound) if dtype.kind == "c" else bound)


def _best(x: jax.Array, axes: Sequence[int], largest: bool) -> jax.Array:
    """The extreme of real values, with `axes` kept. It cannot be trusted where there is a NaN."""
    return (jnp.max if largest else jnp.min)(x, axes, keepdims=True, initial=worst(x.dtype, largest))


def _by_keys(tile: Tile) -> bool:
    """Whether to search with `_greatest_key`: on a CPU, along long rows of real numbers."""
    row = itertools.takewhile(lambda label: label >= tile.ndim, reversed(tile.labels[0]))
    long = math.prod(tile.sizes[label] for label in row) >= _SHORTEST_ROW
    dtype = tile.dtypes[0]
    return tile.platform == "cpu" and long and (dtype.kind in "biu" or dtype in _FLOATS)


def _greatest_key(keys: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The greatest of some integers (benchmark: square-max, tall-argmax).

    XLA stores the operand of a lone reduction first. A joint one becomes a single loop of vector
    instructions, together with the work that makes the operand, and is several times as fast.
    """
    least = np.asarray(worst(keys.dtype, largest=True))
    return lax.max(*lax.reduce((keys, keys), (least, least), lambda a, b: tuple(map(lax.max, a, b)), axes))


@dataclass(frozen=True)
class Extreme(Reduction):
    """`max` or `min` of real values, which for booleans are `any` and `all`."""

    largest: bool
    skip_nan: bool = False

    @property
    def name(self) -> str:
        return "max" if self.largest else "min"

    def scratch(self, tile: Tile) -> int:
        return elements(tile) * (max(tile.dtypes[0].itemsize, 4) + 1)

    def init(self, tile: Tile) -> State:
        dtype = tile.dtypes[0]
        return jnp.full(tile.shape, np.nan if self.skip_nan else worst(dtype, self.largest), dtype)

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        (x,), axes = operands, tile.folded_axes()
        if _by_keys(tile):
            keys = to_keys(x, descending=not self.largest, nan_last=not self.skip_nan)
            key = _greatest_key(tile.mask(keys, worst(keys.dtype, largest=True)), axes)
            best = from_keys(key, x.dtype, descending=not self.largest)
            best = jnp.where(jnp.isnan(best), np.nan, best) if is_inexact(x.dtype) else best
            return self.combine(state, as_result(tile, best))
        fill = worst(x.dtype, self.largest)
        x = tile.mask(x, np.nan if self.skip_nan else fill)
        best = _best(jnp.where(jnp.isnan(x), fill, x) if self.skip_nan else x, axes, self.largest)
        if is_inexact(x.dtype):
            # XLA's own reduction drops NaN from large inputs in some releases.
            missing = (jnp.all if self.skip_nan else jnp.any)(jnp.isnan(x), axes, keepdims=True)
            best = jnp.where(missing, np.nan, best)
        return self.combine(state, as_result(tile, best.squeeze(axes)))

    def combine(self, first: State, second: State) -> State:
        if self.skip_nan:
            return (jnp.fmax if self.largest else jnp.fmin)(first, second)
        return (jnp.maximum if self.largest else jnp.minimum)(first, second)

    def finish(self, tile: Tile, state: State) -> jax.Array:
        return state


@dataclass(frozen=True)
class ArgExtreme(Reduction):
    """The first extreme in C order, and its flat position: `NOWHERE` if `skip_nan` leaves nothing.

    After the values comes one iota for each folded axis. Complex numbers compare by real part first.
    """

    largest: bool
    skip_nan: bool
    # What a step along each iota adds to the flat position.
    strides: tuple[int, ...]

    @property
    def name(self) -> str:
        return "argmax" if self.largest else "argmin"

    def work(self, tile: Tile) -> Work:
        return Work(operations=20 * elements(tile))

    def scratch(self, tile: Tile) -> int:
        return elements(tile) * (2 * max(tile.dtypes[0].itemsize, 4) + 6)

    def init(self, tile: Tile) -> State:
        value = jnp.full(tile.shape, worst(tile.dtypes[0], self.largest), tile.dtypes[0])
        return value, jnp.full(tile.shape, NOWHERE, np.int64), jnp.zeros(tile.shape, bool)

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        x, *iotas = operands
        labels = [axes[0] for axes in tile.labels[1:]]
        extents = [tile.sizes[label] for label in labels]
        fill, seen = worst(x.dtype, self.largest), jnp.ones(tile.shape, bool)
        if self.skip_nan:
            seen = as_result(tile, tile.mask(~jnp.isnan(x), False).any(tile.folded_axes()))
            x = jnp.where(jnp.isnan(x), fill, x)
        # Padding can only tie when every value is the worst, and then the tile's first element wins.
        lanes = tile.align(tile.mask(x, fill), tile.labels[0], [*range(tile.ndim), *labels])
        lanes = lanes.reshape(*tile.shape, math.prod(extents))
        if _by_keys(tile) and lanes.shape[-1] <= 2**31:
            local = self._first_best_key(lanes)
        elif row_by_row(tile) and x.dtype.kind != "c":
            local = self._first_best_row(jnp.moveaxis(lanes, -1, 0))
        else:
            local = self._first_best(lanes)
        if x.dtype.kind == "c" or (is_inexact(x.dtype) and tile.platform != "cpu"):
            # A parallel reduction finds some NaN, but not always the first.
            missing = jnp.isnan(lanes)
            local = jnp.where(missing.any(-1), jnp.argmax(missing, -1), local)
        position = sum(
            iota[index] * stride
            for iota, index, stride in zip(
                iotas, jnp.unravel_index(local, extents), self.strides, strict=True
            )
        )
        value = jnp.take_along_axis(lanes, local[..., None], -1)[..., 0]
        return self.combine(state, (value, position, seen))

    def _first_best_key(self, lanes: jax.Array) -> jax.Array:
        keys, axes = order_key(lanes), [lanes.ndim - 1]
        if not self.largest:
            keys = jnp.where(jnp.isnan(lanes), keys, ~keys)
        # Positions count down, so that the first has the greatest.
        last = 2**31 - 1
        places = last - lax.broadcasted_iota(np.int32, lanes.shape, axes[0])
        if keys.dtype.itemsize <= 4:
            return last - (_greatest_key(keys.astype(np.int64) << 31 | places, axes) & last)
        return last - _greatest_key(jnp.where(keys == _greatest_key(keys, axes)[..., None], places, 0), axes)

    def _first_best_row(self, rows: jax.Array) -> jax.Array:
        def challenge(row: jax.Array, leader: State) -> State:
            wins = self._beats(rows[row], leader[0])
            return jnp.where(wins, rows[row], leader[0]), jnp.where(wins, jnp.int32(row), leader[1])

        return over_rows(len(rows), challenge, (rows[0], jnp.zeros(rows.shape[1:], np.int32)))[1]

    def _first_best(self, lanes: jax.Array) -> jax.Array:
        if lanes.dtype.kind != "c":
            return (jnp.argmax if self.largest else jnp.argmin)(lanes, -1)
        tied = lanes.real == _best(lanes.real, [-1], self.largest)
        imag = jnp.where(tied, lanes.imag, worst(lanes.imag.dtype, self.largest))
        return jnp.argmax(tied & (imag == _best(imag, [-1], self.largest)), -1)

    def _beats(self, a: jax.Array, b: jax.Array) -> jax.Array:
        high, low = (a, b) if self.largest else (b, a)
        if a.dtype.kind == "c":
            ahead = (high.real > low.real) | ((high.real == low.real) & (high.imag > low.imag))
        else:
            ahead = high > low
        return (ahead | jnp.isnan(a)) & ~jnp.isnan(b)

    def combine(self, first: State, second: State) -> State:
        (a, at, a_seen), (b, bt, b_seen) = first, second
        keep = self._beats(a, b) | (~self._beats(b, a) & (at <= bt))
        return jnp.where(keep, a, b), jnp.where(keep, at, bt), a_seen | b_seen

    def finish(self, tile: Tile, state: State) -> tuple[jax.Array, jax.Array]:
        value, position, seen = state
        if not self.skip_nan:
            return value, position
        return jnp.where(seen, value, np.nan), jnp.where(seen, position, NOWHERE)
