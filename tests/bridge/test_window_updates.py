"""One window of an array is read or changed in one pass, wherever it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ooc

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.random.default_rng(0).normal(size=(23, 18)).astype(np.float32)
BLOCK = lax.ScatterDimensionNumbers((0, 1), (), (1, 0))

CASES = {
    "slices": lambda x, i: [
        x.at[1:-1, 2:-3].set(x[2:, 5:] * 2).at[:4, 3].add(x[0, :4]).at[-1].multiply(x[1]),
        x.at[3:, :2].max(0.5).at[:, 1:].min(x[:, :-1]).at[2, 3].subtract(1).at[:].add(x),
    ],
    "traced places": lambda x, i: [x.at[i[0], 2:9].set(7).at[i[1], 3].add(1).at[i[1]].set(2, mode="clip")],
    "windows past the edge": lambda x, i: [
        lax.scatter_add(x, at, x[:5, :4], BLOCK, mode=mode)
        for at in (i, jnp.stack([16, 2]))
        for mode in ("clip", "drop")
    ],
    "fixed starts": lambda x, i: [
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (30, i[0]), (5, 4)), (i[0], 17)),
        (x > 0).at[2:5].max(x[:3] > 0).at[1:3, 4:].set(True),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_a_window_matches_jax(case):
    places = np.array([3, 40], np.int32)
    found = ooc.compute(*ooc.jit(CASES[case])(ooc.asarray(X), places), memory="20kB")
    for ours, theirs in zip(found, jax.jit(CASES[case])(X, places), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("method", ["set", "add"])
def test_the_inside_of_a_grid_is_updated_in_one_stage(method):
    def relax(u):
        return getattr(u.at[1:-1, 2:-2], method)((u[2:, 2:-2] + u[:-2, 2:-2]) / 2)

    plan = ooc.explain(ooc.jit(relax)(ooc.ones((20_000, 20_000), np.float32)), memory="100MB")
    assert len(plan.stages) == 1
    assert "scatter" not in str(plan)
