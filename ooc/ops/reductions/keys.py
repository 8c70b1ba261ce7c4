"""Integers that stand in the order of floats, since a CPU compares and sorts those much faster."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ooc.blocks.dtypes import is_inexact


def as_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def order_key(x: jax.Array) -> jax.Array:
    """Integers in the order of the real values `x`: NaN is greatest, and the two zeros are equal."""
    if not is_inexact(x.dtype):
        return x.astype(np.uint8) if x.dtype == bool else x
    bits = as_bits(x)
    top = np.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(x), top, jnp.where(bits < 0, -(bits & top), bits))


def mirror_negatives(bits: jax.Array) -> jax.Array:
    """The bits of floats as integers in the same order, and the other way round."""
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def to_keys(x: jax.Array, descending: bool, nan_last: bool = True) -> jax.Array:
    """Integers in the order of the real values `x`, from which `from_keys` gets the values back."""
    if not is_inexact(x.dtype):
        return ~x if descending else x
    keys = mirror_negatives(as_bits(x))
    limits = np.iinfo(keys.dtype)
    return jnp.where(jnp.isnan(x), limits.max if nan_last else limits.min, ~keys if descending else keys)


def from_keys(keys: jax.Array, dtype: np.dtype, descending: bool) -> jax.Array:
    keys = ~keys if descending else keys
    return lax.bitcast_convert_type(mirror_negatives(keys), dtype) if is_inexact(dtype) else keys
