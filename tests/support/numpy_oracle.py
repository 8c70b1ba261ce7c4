"""Compare lazy results with NumPy's, under budgets that force many ragged tiles."""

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


def assert_same(got, want, rtol=0.0, label="", atol=None):
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), label
    if rtol and want.dtype.kind in "fc":
        atol = np.finfo(want.dtype).tiny if atol is None else atol
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=str(label))
    else:
        np.testing.assert_array_equal(got, want, err_msg=str(label))


def rounding(want):
    """The tolerances for a result that may be added up in another order than NumPy's."""
    want = np.asarray(want)
    if want.dtype.kind not in "fc":
        return {}
    rtol = 4 * np.finfo(want.dtype).resolution
    return {"rtol": rtol, "atol": rtol * min(float(np.abs(want[np.isfinite(want)]).max(initial=0)), 1)}


def assert_close(got, want):
    assert_same(got, want, **rounding(want))


def assert_computes_to(lazy, want, rtol=0.0, label="", memory="16kB", atol=None):
    """That `lazy` announces, and computes to, the shape, type and values of `want`."""
    if isinstance(want, tuple | list):
        for got, part in zip(lazy, want, strict=True):
            assert_computes_to(got, part, rtol, label, memory, atol)
        return
    assert isinstance(lazy, ooc.Array), label
    assert (lazy.shape, lazy.dtype) == (want.shape, want.dtype), label
    assert_same(lazy.compute(memory=memory), want, rtol, label, atol)


def check(expression, *arrays, memory=SMALL, lazy=None):
    """`expression(xp, *arrays)` returns one array or several, which must be the same for both modules."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = jax.tree.leaves(expression(np, *arrays))
    with ooc.config(memory=memory):
        results = jax.tree.leaves(expression(ooc, *(lazy or map(ooc.asarray, arrays))))
    for result, want in zip(results, map(np.asarray, expected), strict=True):
        # The result counts against the budget too.
        assert_computes_to(result, want, memory=memory + result.nbytes, **rounding(want))


def outcome(function, *arguments):
    """The result, or the built-in class of the error."""
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
