"""Norms, and the lazy functions of `ooc.linalg`, against NumPy."""

import numpy as np
import pytest

import ooc
from ooc import linalg
from tests.support.linalg_matrices import normal, with_singular_values


def check(name, calls):
    """One job for all the calls, so that they share a compilation."""
    found = ooc.compute(*(getattr(linalg, name)(*args, **kwargs) for args, kwargs in calls))
    for actual, (args, kwargs) in zip(found, calls, strict=True):
        expected = getattr(np.linalg, name)(*args, **kwargs)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True, err_msg=str(kwargs))


@pytest.mark.parametrize("x", [normal((4, 5), "c8"), np.array([[-128, 3, 1], [5, 127, -7]], "i1")])
def test_every_order(x):
    orders = [None, 1, -1, 2, -2, np.inf, -np.inf]
    check("norm", [((x, order), {}) for order in [*orders, "fro", "nuc"]])
    check("norm", [((x, order, 1), {}) for order in [*orders, 0, 2.5]])


def test_axes_and_keepdims():
    x = normal((2, 3, 4))
    check("norm", [((x,), {"keepdims": True}), ((x, 1, (2, 0)), {}), ((x, np.inf, (2, 0), True), {})])
    check("vector_norm", [((x,), {"axis": (0, 2), "ord": 3, "keepdims": True}), ((x,), {})])
    check("matrix_norm", [((x,), {}), ((x[0],), {"ord": 2, "keepdims": True})])


def test_half_precision_does_not_overflow_on_the_way():
    assert linalg.norm(np.array([3000, 4000], "f2")).compute() == np.float16(5000)


def test_the_spectral_norm_of_a_square_larger_than_the_budget():
    a = with_singular_values((200, 200), [7, 3, 1])
    np.testing.assert_allclose(linalg.norm(a, 2, memory="300kB"), 7)


@pytest.mark.parametrize(("shape", "order"), [((3,), "fro"), ((3, 3), 3), ((2, 2, 2), 1)])
def test_orders_that_numpy_refuses(shape, order):
    with pytest.raises(ValueError, match="norm"):
        linalg.norm(np.ones(shape), order)


def test_products_and_diagonals():
    x, v, w = normal((2, 3, 4)), normal(3), normal(4)
    check("multi_dot", [(([v, x[0], x[1].T, x[0], w],), {}), (([x[0], x[1].T, v],), {}), (([v, v],), {})])
    check("outer", [((v, w), {})])
    check("matmul", [((x, w), {})])
    check("vecdot", [((x, w), {})])
    check("tensordot", [((x, x[0]), {"axes": 2})])
    check("matrix_transpose", [((x,), {})])
    check("diagonal", [((x,), {"offset": 1})])
    check("trace", [((x,), {"offset": -1})])


def test_multi_dot_avoids_the_large_intermediate():
    column = ooc.ones((10**6, 1))
    assert ooc.explain(linalg.multi_dot([column, column.T, column]), memory="100MB").seconds < 10


def test_numpys_functions_dispatch_here():
    x = np.linalg.solve(ooc.asarray([[1e-18, 1], [1, 1]]), [2, 5])
    assert isinstance(x, ooc.Array)
    np.testing.assert_allclose(x, [3, 2])
