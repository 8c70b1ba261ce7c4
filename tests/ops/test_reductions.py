"""Reductions and scans against NumPy."""

import math

import numpy as np
import pytest

import ooc
from tests.support.numpy_oracle import SMALL, check, sample

nan = np.nan
REDUCTIONS = "sum prod mean var std min max argmin argmax".split()  # noqa: SIM905
REDUCTIONS += ["nan" + name for name in REDUCTIONS] + ["any", "all", "count_nonzero", "ptp", "average"]
SCANS = ["cumsum", "cumprod", "nancumsum", "nancumprod"]
TYPES = ["float32", "float64", "int8", "uint64", "int64", "bool", "complex64", "float16"]

CASES = {
    "64 bits": (np.array([2**40 + 3, 5, -(2**35)]), lambda x: x.sum(), np.int64(1065151889416)),
    "small terms": (np.float32([2**24] + [1] * 8), lambda x: x.sum(), np.float32(16777224)),
    "half": (np.full(6, 30000, np.float16), lambda x: x.mean(), np.float16(30000)),
    "cancelling": (4e9 + np.array([1, 3, 5, 7, 9]), lambda x: x.var(), np.float64(8)),
    "flat index": (np.array([[5, 4, 0, 6], [0, 7, 8, 9]]), lambda x: x.argmin(), np.int64(2)),
    "first NaN": (np.array([[5, 4, nan, 6], [nan, 7, 8, 9]]), lambda x: x.argmax(), np.int64(2)),
    "NaN block": (
        np.array([[nan, nan, 3, 8], [6, 2, nan, nan]]),
        lambda x: ooc.nanargmax(x, axis=1),
        np.array([3, 0]),
    ),
    "carry": (np.arange(1, 8), lambda x: x.cumsum(), np.array([1, 3, 6, 10, 15, 21, 28])),
}


def smallest_budget(x):
    """Within a factor of 1.3. It forces the smallest tiles."""
    memory = 64
    while True:
        try:
            return memory, x.compute(memory=memory)
        except ooc.MemoryBudgetError:
            memory = int(memory * 1.3)


@pytest.mark.parametrize("case", CASES)
def test_known_traps_in_every_layout(case, stored):
    values, function, expected = CASES[case]
    for chunk in (1, 2, 9):
        result = function(stored(values, (chunk,) * values.ndim))
        for actual in (smallest_budget(result)[1], result.compute(memory="1MB")):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", REDUCTIONS + SCANS)
def test_random_inputs(name):
    seed = (REDUCTIONS + SCANS).index(name)
    rng = np.random.default_rng(seed)
    for dtype in (TYPES[seed % 2], TYPES[2 + seed % 6]):
        dtype = "int16" if (name, dtype) == ("ptp", "bool") else dtype
        # In float64, what is left after the extremes of int64 cancel is only rounding.
        dtype = "int32" if dtype == "int64" and name.endswith(("mean", "average")) else dtype
        x = sample((7, 11, 13), dtype, seed, special=dtype not in ("complex64", "float16"))
        if "prod" in name and x.dtype.kind in "fc":
            x = np.where(np.isfinite(x), np.where(x.real > 0, 1 + x / 64, x**0), x).astype(dtype)
        axes = [None, 0, 1, -1] + ([] if "arg" in name or name in SCANS else [(0, 2), (2, 1)])
        keywords = {"axis": axes[rng.integers(len(axes))]}
        if name not in SCANS:
            keywords["keepdims"] = bool(rng.integers(2))

        def expression(xp, x, keywords=keywords):
            result = getattr(xp, name)(x, **keywords)
            if xp is np and x.dtype.kind in "fc" and np.asarray(result).dtype.kind in "fc":
                # NumPy's own rounding in narrow types is worse than the tolerance.
                wide = x.astype(np.result_type(x, np.float64))
                return np.asarray(getattr(np, name)(wide, **keywords)).astype(result.dtype)
            return result

        check(expression, x)


@pytest.mark.parametrize("name", REDUCTIONS + SCANS)
def test_result_types(name):
    for dtype in TYPES:
        x = np.ones((2, 3), dtype)
        if (name, dtype) != ("ptp", "bool"):
            expected, actual = getattr(np, name)(x, axis=1), getattr(ooc, name)(x, axis=1)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "nanstd", "all", "max", "argmin", "cumsum"])
def test_empty_and_zero_dimensional(name):
    function, empty = (lambda xp, x, **k: getattr(xp, name)(x, **k)), np.zeros((3, 0), np.float32)
    check(function, np.array(2.5))
    check(lambda xp, x: function(xp, x, axis=0), empty)
    if name in ("max", "argmin"):
        with pytest.raises(ValueError, match="zero-size"):
            function(ooc, empty, axis=1)
    else:
        check(lambda xp, x: function(xp, x, axis=1), empty)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("memory", [10**6, 10**8])
def test_tiles_large_enough_for_the_fast_loops_and_for_xla_to_drop_nan(axis, memory):
    x = sample((259, 256), np.float32)
    x[5, 7] = x[200, 7] = x[258, 255] = nan
    names = ["max", "nanmin", "argmax", "nanargmin", "sum", "nanmean", "std", "nanvar"]
    results = ooc.compute(*(getattr(ooc, name)(x, axis) for name in names), memory=memory)
    for name, result in zip(names, results, strict=True):
        np.testing.assert_allclose(result, getattr(np, name)(x.astype(float), axis), rtol=3e-7, err_msg=name)


def test_wide_tiles_of_integers_and_doubles():
    g, x = sample((67, 256), np.int8, special=True), sample((67, 256), np.float64) + 1e9
    check(lambda xp, g: [g.sum(0), g.sum(1), g.T.std(1), g.var(1)], g, memory=10**7)
    for axis in (0, 1):
        np.testing.assert_allclose(ooc.var(x, axis).compute(), (x - 1e9).var(axis), rtol=1e-14)


def test_accuracy_does_not_fall_with_the_number_of_tiles():
    x = np.r_[1e16, np.full(4096, 2.0**-10)]
    assert ooc.sum(x).compute(memory=2000) == math.fsum(x)
    y = 1e12 + sample(5000, np.float64) + np.arange(5000) // 1000
    np.testing.assert_allclose(ooc.var(y).compute(memory=2000), (y - 1e12).var(), rtol=1e-14)


def test_numpys_arguments():
    x, w = sample((9, 14), np.float64), 1 + np.arange(14.0)
    check(
        lambda xp, x: [
            xp.sum(x, 1, np.int8, initial=3, where=x > 0),
            xp.max(x, 0, initial=-9, where=x < 0),
            xp.mean(x, 1, where=w > 3),
            xp.std(x, 0, correction=1, where=x != 0),
            xp.var(x, 1, ddof=20),
            xp.var(x, 1, mean=np.ones((9, 1))),
            xp.sum(x, ()),
            xp.average(x, 1, w, returned=True),
            xp.cumulative_sum(x, axis=1, include_initial=True),
            xp.cumulative_prod(x[0], include_initial=True),
            xp.diff(x, 2, 0, prepend=1, append=x[:2]),
            xp.diff(x > 0),
        ],
        x,
    )


def test_complex_numbers_order_by_real_part_and_nan_wins():
    x = sample((9, 30), np.complex128)
    x[2, 17] = x[2, 25] = complex(0, nan)
    check(lambda xp, x: [x.max(1), x.argmin(1), xp.nanmin(x, 1)], x)


def test_a_lane_of_nan_has_no_position():
    x = np.array([[nan, nan], [nan, 2]])
    for lazy in (
        ooc.nanargmin(x, 1),
        ooc.nanargmax(x[0]) + 1,
        ooc.nanargmax(x[:, :1], 0, keepdims=True).sum(),
    ):
        with pytest.raises(ValueError, match="All-NaN slice"):
            lazy.compute()
    assert ooc.nanargmin(x, 1)[1].item() == 1
    check(lambda xp, x: [xp.nanmax(x, 1), xp.nanmean(x, 1), xp.nanvar(x, 1, ddof=1)], x)


def test_indexing_a_scan_keeps_the_carry():
    check(
        lambda xp, x: [x.cumsum(0)[30::-7, [3, 1]], x.T.argmax(), x[::-1].argmin(0)],
        sample((40, 9), np.int32),
    )


def test_statistics_share_one_pass(stored):
    values = sample((40, 30), np.float32)
    a, b = (stored(values, (10, 10)) for _ in range(2))
    plan = ooc.explain((a * b).mean(0), a.std(0), ooc.nanmean(b, 0), a.argmax(0), memory=10 * SMALL)
    assert (len(plan.stages), plan.bytes_read) == (1, 2 * values.nbytes)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (np.exceptions.AxisError, lambda x: x.sum(2)),
        (ValueError, lambda x: x.sum((0, 0))),
        (TypeError, lambda x: x.argmax((0, 1))),
        (ValueError, lambda x: x.max(where=x > 0)),
        (TypeError, lambda x: x.sum(where=x)),
        (ValueError, lambda x: x.var(ddof=1, correction=1)),
        (ValueError, lambda x: ooc.cumulative_sum(x)),
        (ValueError, lambda x: ooc.diff(x, -1)),
        (ZeroDivisionError, lambda x: ooc.average(x, 0, [1, -1])),
        (TypeError, lambda x: ooc.average(x, weights=[1, 2])),
    ],
)
def test_bad_arguments(error, call):
    with pytest.raises(error):
        call(ooc.asarray(np.ones((2, 3))))
