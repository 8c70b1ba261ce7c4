"""Keep the compiler from merging one floating-point operation with the next.

XLA rewrites pairs of operations by rules that hold only for real numbers. `x * float(mask)` becomes
`where(mask, x, 0)`, which loses NaN; `log(exp(x))` becomes `x` and `sqrt(x * x)` becomes `abs(x)`, which
lose an overflow; `a / b / c` becomes `a / (b * c)`, which makes one. LLVM then turns `a * b - c` into one
instruction that does not round the product, so that `x * x - x * x` is no longer zero.

Each such rule looks at the operation that made an operand. So a kernel that stands for one of NumPy's
functions takes its computed operands through `sealed`, past which no rule can see, whichever rules a release
of XLA has. Seals stand between operations and not after the last, because the CPU's library adds up a plain
expression such as `a * b` without a temporary, and a sealed one only with one.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ooc.blocks.dtypes import is_inexact


def sealed(x: jax.Array) -> jax.Array:
    """The values of `x`, from an operation that the compiler can fuse but not see through.

    `lax.optimization_barrier` would not do: some releases drop it before LLVM runs, and others write the
    value to a temporary as large as the tile.
    """
    if x.dtype.kind == "c":
        return lax.complex(sealed(x.real), sealed(x.imag))
    # A NaN plus itself is the same NaN, sign included.
    return lax.select(x != x, x + x, x) if is_inexact(x.dtype) else x


def sealed_at(operands: Sequence[jax.Array], places: Sequence[int]) -> list[jax.Array]:
    return [sealed(x) if place in places else x for place, x in enumerate(operands)]


def plus_zero(x: jax.Array) -> jax.Array:
    """`0 + x`, which turns -0 into 0. NumPy's sums start from 0, and XLA drops such an addition."""
    if x.dtype.kind == "c":
        return lax.complex(plus_zero(x.real), plus_zero(x.imag))
    return jnp.where(x == 0, 0, x) if is_inexact(x.dtype) else x


def nearest_quotient(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x / y` to the nearest number, which a GPU's float32 division misses by a unit or two."""

    def in_float64(x: jax.Array, y: jax.Array) -> jax.Array:
        # The compiler would narrow a plain division again. This is still too close to round otherwise.
        return (x.astype(np.float64) * (1 / y.astype(np.float64))).astype(np.float32)

    return lax.platform_dependent(x, y, cuda=in_float64, default=lax.div) if x.dtype == np.float32 else x / y


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x / y` by a true division, even where `y` is a constant or repeats along an axis.

    XLA would multiply by `1 / y`. Then 49 / 49 is not 1, and the reciprocal of a large `y` is flushed to
    zero. Sealing `y` does not stop that, since the seal would repeat too, so `y` is made to depend on `x`.
    """
    return nearest_quotient(x, jnp.where(jnp.isnan(x), x, y))
