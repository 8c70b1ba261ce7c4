"""`jax.random` under `ooc.jit` gives JAX's own bits, however the draw is tiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.extend.random import threefry2x32_p

import ooc

SHAPE = 37, 53


def several_keys(key):
    keys = jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(600))
    keys = jnp.concatenate([keys[::-2], random.split(key, (20, 15)).T.ravel()])
    return jax.vmap(lambda key: random.bits(random.split(key)[1], (3,)))(keys)


DRAWS = {
    "words": lambda key: random.bits(key, SHAPE),
    "bytes": lambda key: random.bits(key, (7, 1, 31, 29), np.uint8),
    "uniform": lambda key: random.uniform(key, SHAPE, jnp.bfloat16),
    "a part": lambda key: random.bernoulli(key, 0.3, (90, 210)).T[5::2].reshape(-1)[7:],
    "integers": lambda key: random.randint(key, SHAPE, -5, 1000),
    "several keys": several_keys,
}


@pytest.mark.parametrize("case", DRAWS)
def test_a_draw_has_the_bits_of_jax(case):
    key = random.PRNGKey(3) if case == "words" else random.key(3)
    lazy = ooc.jit(DRAWS[case])(key)
    found = lazy.compute(memory=lazy.nbytes + 6000)
    assert found.dtype == lazy.dtype
    np.testing.assert_array_equal(found, jax.jit(DRAWS[case])(key))


def test_a_draw_of_64_bits():
    with jax.enable_x64(True):
        found = ooc.jit(lambda key: random.bits(key, SHAPE, np.uint64))(random.key(1))
        np.testing.assert_array_equal(found.compute(memory="24kB"), random.bits(random.key(1), SHAPE, "u8"))


def test_the_corner_of_a_draw_too_large_to_make():
    key, side = random.key(9), 2**17
    corner = ooc.jit(lambda key: random.bits(key, (side, side)))(key)[-1, -4:]
    low = np.arange(2**32 - 4, 2**32).astype(np.uint32)
    a, b = threefry2x32_p.bind(*random.key_data(key), np.full(4, 3, np.uint32), low)
    np.testing.assert_array_equal(corner.compute(memory="1MB"), a ^ b)


def test_other_generators_run_whole():
    def draw(key):
        return random.bits(random.split(key)[1], SHAPE)

    key = random.key(0, impl="rbg")
    np.testing.assert_array_equal(ooc.jit(draw)(key).compute(), draw(key))
    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(ooc.jit(draw)(random.key(0)).compute(), draw(random.key(0)))
