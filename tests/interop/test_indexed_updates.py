"""`x.at[...]` of a lazy array gives what it gives on a `jax.Array`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from tests.support.measuring import unwritten, whole_numbers

X = whole_numbers((90, 70))
# Repeated, negative and out of range.
ROWS, UNIQUE = np.array([3, 80, 3, -1, 200]), np.array([3, 80, -1, 200])
VALUES = 2 + abs(whole_numbers((5, 70), seed=1))

# Each takes the array, the same values to make masks from, and a function that makes an operand lazy.
CASES = {
    "get": lambda x, m, lazy: x.at[lazy(ROWS), 1::9].get(),
    "get, filled": lambda x, m, lazy: x.at[ROWS].get(mode="fill", fill_value=-7),
    "get by mask": lambda x, m, lazy: x.at[m > 3].get(),
    "set": lambda x, m, lazy: x.at[lazy(UNIQUE)].set(lazy(VALUES[:4])),
    "set a slice": lambda x, m, lazy: x.at[None, 5:60:7, ..., np.int64(-2)].set(np.arange(8.0)),
    "add, clipped": lambda x, m, lazy: x.at[ROWS].add(VALUES, mode="clip"),
    "subtract": lambda x, m, lazy: x.at[[1, 1], [2, 2]].subtract(2),
    "multiply": lambda x, m, lazy: x.at[lazy(ROWS)].multiply(VALUES),
    "divide": lambda x, m, lazy: x.astype(np.int32).at[ROWS].divide(2),
    "power": lambda x, m, lazy: x.at[:, 3].power(2),
    "min": lambda x, m, lazy: x.at[ROWS].min(lazy(-VALUES)),
    "max": lambda x, m, lazy: x.at[ROWS].max(VALUES),
    "apply": lambda x, m, lazy: x.at[ROWS].apply(jnp.negative),
    "a mask of rows": lambda x, m, lazy: x.at[m[:, 0] > 0].add(9),
    "a mask of columns": lambda x, m, lazy: x.at[:, m[0] > 0].set(np.arange((X[0] > 0).sum(), dtype="f4")),
    "a mask of no axes": lambda x, m, lazy: x.at[(m[0, 0] < 9)[...]].add(1).at[1].add(1).at[False].add(1),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_answer_is_jaxs(case):
    x = ooc.asarray(X)
    # With a NumPy array to make its masks from, JAX can compile each case whole.
    expected = jax.jit(lambda: case(jnp.asarray(X), X, np.asarray))()
    np.testing.assert_array_equal(case(x, x, ooc.asarray).compute(), np.asarray(expected), strict=True)
    np.testing.assert_array_equal(x.compute(), X)


def test_the_last_update_of_an_element_wins_in_any_tile():
    rows, columns = np.random.default_rng(0).integers(12, size=(2, 700)) * [[2], [3]]
    expected, values = X[:23, :37].copy(), np.arange(700, dtype=np.float32)
    found = ooc.asarray(X[:23, :37]).at[rows, columns].set(values)
    for row, column, value in zip(rows, columns, values, strict=True):
        expected[row, column] = value
    np.testing.assert_array_equal(found.compute(memory="40kB"), expected, strict=True)


def test_no_bits_are_lost_outside_x64_mode():
    found = ooc.asarray(np.array([2**40, 1])).at[1].add(2**41), ooc.zeros(2).at[0].set(0.1)
    assert [x.tolist() for x in ooc.compute(*found)] == [[2**40, 2**41 + 1], [0.1, 0]]
    assert not jax.config.jax_enable_x64


def test_a_huge_array_is_updated_lazily(tmp_path):
    x = unwritten(tmp_path / "x.zarr", (2**33,), (2**20,))
    changed = x.at[np.array([2**32 + 1])].set(np.array([0.1]))
    np.testing.assert_array_equal(changed[2**32 : 2**32 + 3].compute(), np.float32([0, 0.1, 0]), strict=True)
    matrix = unwritten(tmp_path / "matrix.zarr", (2**15, 2**15))
    for y in (changed, x.at[x < 0].set(0), matrix.at[ROWS, ROWS].set(1), matrix.at[3:9, 4:9].set(1)):
        plan = ooc.explain(y, memory="256MB")
        assert plan.bytes_read == y.nbytes and plan.spill_bytes < 2**20


def test_bad_indices_and_values_are_refused():
    x = ooc.asarray(X)
    with pytest.raises(IndexError, match="boolean index did not match"):
        x.at[x[0] > 0].set(0)
    with pytest.raises(TypeError, match="integer or boolean"):
        x.at[x[0]].set(0)
    with pytest.raises(ValueError, match="broadcast"):
        x.at[0].set(np.ones(3))
