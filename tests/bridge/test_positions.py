"""Under `ooc.jit`, a position or count that int32 cannot hold is refused before any work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ooc

FUNCTIONS = {
    "argmax": jnp.argmax,
    "nanargmin": jnp.nanargmin,
    "argsort": lambda x: jnp.argsort(x.ravel()),
    "arange": lambda x: jnp.arange(x.size),
    "count": jnp.count_nonzero,
    "count of counts": lambda x: (x > 0).sum(1).sum(),
    "running count": lambda x: jnp.cumsum(x > 0),
    "count by where": lambda x: jnp.where(x > 0, 1, 0).sum(),
    "count by product": lambda x: (x > 0).ravel().astype(int) @ (x > 1).ravel(),
    "bincount": lambda x: jnp.bincount(x.astype(int).ravel(), length=4),
    "index": lambda x: x.ravel()[jnp.arange(3)],
    "window": lambda x: lax.dynamic_slice(x.ravel(), (x[0, 0].astype(int),), (3,)),
    "median": jnp.median,
}


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_refused_only_where_the_type_is_too_narrow(name):
    f, huge = FUNCTIONS[name], ooc.ones((50_000, 50_000), np.float32)
    with pytest.raises(OverflowError, match="x64 mode"):
        ooc.jit(f)(huge)
    for x64, x in ((False, huge[:40_000]), (True, huge)):
        with jax.enable_x64(x64):
            assert ooc.jit(f)(x).dtype == jax.eval_shape(f, jax.ShapeDtypeStruct(x.shape, x.dtype)).dtype


def test_the_limit_is_exact():
    assert ooc.jit(jnp.argmax)(ooc.ones(2**31, np.int8)).dtype == np.int32
    assert ooc.jit(jnp.sum)(ooc.ones(2**31 - 1, bool)).dtype == np.int32
    for f, x in ((jnp.argmax, ooc.ones(2**31 + 1, np.int8)), (jnp.sum, ooc.ones(2**31, bool))):
        with pytest.raises(OverflowError, match=r"2,147,483,648.*int32"):
            ooc.jit(f)(x)


def test_positions_within_rows_and_sums_of_values_are_allowed():
    x = ooc.ones((50_000, 50_000), np.int32)
    results = ooc.jit(lambda x: (x.argmax(1), (x > 0).sum(0), x.sum(), (x > 0).mean(), x.ravel()[-1]))(x)
    assert [result.shape for result in results] == [(50_000,), (50_000,), (), (), ()]


def test_jaxs_own_refusal_gets_the_remedy():
    with pytest.raises(ValueError, match=r"(?s)top_k.*x64 mode.*outside ooc\.jit"):
        ooc.jit(lambda x: lax.top_k(x, 3))(ooc.ones(2**32, np.float32))
