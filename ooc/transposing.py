"""Transpose a large tile without falling out of a processor's caches."""

import math
from collections.abc import Sequence

import jax
from jax import lax

# Rows in one strip. Their cache lines and pages all stay at hand until the strip is done.
_STRIP = 64
# Fewer rows than this stay at hand anyway, and so do rows that are shorter than that.
_LEAST_ROWS, _LEAST_ROW_ELEMENTS = 512, 256


def needs_strips(shape: Sequence[int], axis: int, platform: str) -> bool:
    """Whether `transposed` makes a copy of its own when that axis becomes the last."""
    far_apart = math.prod(shape[axis + 1 :]) >= _LEAST_ROW_ELEMENTS
    return platform == "cpu" and far_apart and shape[axis] >= _LEAST_ROWS


def transposed(x: jax.Array, order: Sequence[int], platform: str) -> jax.Array:
    """`lax.transpose`, for a value that takes part in other work (benchmark: square-symmetrise).

    XLA would fuse the two, and then take each element from another row, which is three times as slow.
    """
    if not order or not needs_strips(x.shape, order[-1], platform):
        return lax.transpose(x, order)

    def copy_strip(number: jax.Array, result: jax.Array) -> jax.Array:
        # Both calls move a last strip that would stick out back inside.
        strip = lax.dynamic_slice_in_dim(x, number * _STRIP, _STRIP, order[-1])
        return lax.dynamic_update_slice_in_dim(result, lax.transpose(strip, order), number * _STRIP, -1)

    empty = lax.empty(tuple(x.shape[axis] for axis in order), x.dtype)
    return lax.fori_loop(0, -(-x.shape[order[-1]] // _STRIP), copy_strip, empty)
