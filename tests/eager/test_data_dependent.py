"""Counting, and the functions whose shape depends on the data, against NumPy."""

import tracemalloc

import numpy as np
import pytest

import ooc
from ooc.array import lifted
from ooc.ops.ordering.counting import scatter_add
from tests.support.numpy_oracle import SMALL, assert_close, check, sample


@pytest.mark.parametrize("chunks", [(1, 1), (2, 3), (3, 4)])
def test_masks_select_in_c_order(chunks, stored):
    x = np.arange(12).reshape(3, 4)
    check(lambda xp, x: [x[x % 3 == 0], x[x[:, 0] > 0]], x, lazy=[stored(x, chunks)], memory=2000)


def test_more_positions_than_the_budget_holds():
    x = sample((7, 11, 23), np.float32, special=True)
    check(lambda xp, x: [xp.flatnonzero(x), xp.nonzero(x > -1), xp.argwhere(x)], x)


@pytest.mark.parametrize("x", [np.zeros((3, 0)), np.zeros(4), np.array(2.0)], ids=["empty", "zeros", "0-d"])
def test_next_to_nothing(x):
    check(lambda xp, x: [xp.flatnonzero(x), xp.argwhere(x), xp.unique_all(x), xp.histogram(x, 2)], x)


@pytest.mark.parametrize("dtype", ["float32", "uint64", "bool", "complex64"])
def test_unique(dtype):
    x = sample((9, 13), dtype, special=dtype != "complex64")
    check(lambda xp, x: xp.unique(x, True, True, True), x)


def test_the_array_api_counts_each_nan_apart():
    x = np.array([[2, np.nan, 0.0], [-0.0, np.nan, 2]])
    check(lambda xp, x: [xp.unique_all(x), xp.unique_counts(x)], x)


def test_more_distinct_values_than_the_budget_holds():
    x = np.random.default_rng(0).integers(0, 1500, 1500)
    check(
        lambda xp, x: [xp.unique(x), xp.unique(x, return_index=True, return_counts=True)], x, memory=2 * SMALL
    )


@pytest.mark.parametrize("function", [ooc.unique_counts, ooc.flatnonzero])
def test_host_memory_keeps_to_the_budget(function):
    x, budget = ooc.asarray(np.random.default_rng(0).permutation(300_000)), 2_000_000
    with ooc.config(memory=budget):
        function(x)  # Imports and compiles.
        tracemalloc.start()
        try:
            function(x)
            assert tracemalloc.get_traced_memory()[1] < budget
        finally:
            tracemalloc.stop()


def test_unique_rows_need_the_whole_array():
    x = sample((40, 2), bool)
    check(lambda xp, x: xp.unique(x, axis=0, return_counts=True), x)
    with ooc.config(memory=1000), pytest.raises(ooc.MemoryBudgetError, match="axis="):
        ooc.unique(x, axis=0)


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        ("float32", {"bins": 30}),
        ("float64", {"bins": 20, "range": (-1, 1), "density": True}),
        ("int8", {"bins": [-3, 0, 0, 2, 6]}),
        ("float32", {"bins": [-np.inf, 0.1, 1], "weights": sample((23, 31), np.float32, 1)}),
        ("int64", {"bins": "auto"}),
    ],
)
def test_histogram(dtype, keywords):
    x = sample((23, 31), dtype, special="range" in keywords)
    check(lambda xp, x: xp.histogram(x, **keywords), x, memory=10**6 if dtype == "int64" else SMALL)


def test_bincount_with_more_bins_than_the_budget_holds():
    x = np.random.default_rng(0).integers(0, 900, 200)
    check(lambda xp, x: [xp.bincount(x), xp.bincount(x % 5, x / 4, 9), xp.bincount(x[:0], minlength=2)], x)


def test_scatter_add_and_any_rows_of_it():
    positions, updates = np.random.default_rng(0).integers(0, 50, (6, 11)), sample((6, 11, 7), np.float32)
    expected = np.zeros((50, 7), np.float32)
    np.add.at(expected, positions, updates)
    table = lifted(scatter_add)(50, positions, updates)
    for rows in (slice(None), slice(45, 3, -4), [7, 7, 49, 0, 7]):
        assert_close(table[rows].compute(memory=2 * SMALL), expected[rows])


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: ooc.bincount([1, -1])),
        (TypeError, lambda: ooc.bincount([1.0])),
        (ValueError, lambda: ooc.histogram([1, np.nan])),
        (ValueError, lambda: ooc.histogram([1.0], [2, 1])),
        (ValueError, lambda: ooc.histogram([1.0], weights=[1, 2])),
        (ValueError, lambda: ooc.nonzero(1)),
    ],
)
def test_bad_arguments(error, call):
    with pytest.raises(error):
        call()
