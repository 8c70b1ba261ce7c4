"""Products of boolean matrices by counting bits, which is the faster on a CPU without int8 instructions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_WORD = 32
# The words of one step. XLA vectorises an unrolled sum of counts, but not a reduction over them.
_UNROLLED = 16


def is_worth_packing(rows: int, columns: int, terms: int) -> bool:
    """Packing an element pays only if it is then used many times (benchmark: grm)."""
    return min(rows, columns) >= 256 and terms >= 2 * _WORD * _UNROLLED


def count_shared(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a.T @ b` in int32, for boolean matrices."""

    def step(total: jax.Array, words: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        counts = [lax.population_count(words[0][i][:, None] & words[1][i]) for i in range(_UNROLLED)]
        return total + sum(counts[1:], counts[0]).astype(np.int32), None

    return lax.scan(step, jnp.zeros((a.shape[1], b.shape[1]), np.int32), (_packed(a), _packed(b)))[0]


def _packed(x: jax.Array) -> jax.Array:
    """Steps x words x columns. Which row goes to which bit is immaterial, as long as both operands agree."""
    x = lax.optimization_barrier(jnp.pad(x, ((0, -len(x) % (_WORD * _UNROLLED)), (0, 0))))
    planes = x.reshape(_WORD, -1, _UNROLLED, x.shape[1])
    bits = [planes[i].astype(np.uint32) << np.uint32(i) for i in range(_WORD)]
    return lax.optimization_barrier(sum(bits[1:], bits[0]))
