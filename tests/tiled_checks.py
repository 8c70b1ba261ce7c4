"""Run one expression through NumPy and through ooc, under a budget that forces many ragged tiles."""

import warnings

import jax
import numpy as np

import ooc

SMALL = 6000


def sample(shape, dtype, seed=0, special=False):
    """Values with many ties. `special` adds NaN and infinities, or the integer extremes."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    x = rng.integers(0 if dtype.kind in "ub" else -6, 2 if dtype.kind == "b" else 7, shape)
    if dtype.kind in "fc":
        x = x / 4 + (1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else 0)
    x = np.array(x, dtype)
    if special and dtype.kind != "b":
        odd = (
            [np.nan, np.nan, np.inf, -np.inf]
            if dtype.kind in "fc"
            else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        )
        places = rng.random(shape) < 0.04
        x[places] = rng.choice(np.array(odd, dtype), places.sum())
    return x


def assert_same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        tolerance = 4 * np.finfo(expected.dtype).resolution
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * min(float(scale), 1))
    else:
        np.testing.assert_array_equal(actual, expected)


def check(expression, *arrays, memory=SMALL, lazy=None):
    """`expression(xp, *arrays)` returns one array or several, which must be the same for both modules."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = jax.tree.leaves(expression(np, *arrays))
    with ooc.config(memory=memory):
        results = jax.tree.leaves(expression(ooc, *(lazy or map(ooc.asarray, arrays))))
    for result, wanted in zip(results, expected, strict=True):
        # The result counts against the budget too.
        assert_same(result.compute(memory=memory + result.nbytes), wanted)
