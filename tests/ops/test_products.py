"""Products against NumPy, and the order in which they are taken."""

import numpy as np
import pytest

import ooc
from ooc import graph
from tests.support.numpy_oracle import check, sample


@pytest.mark.parametrize("chunk", [1, 2, 9])
def test_known_traps_in_every_layout(chunk, stored):
    def run(expression, *arrays):
        check(expression, *arrays, lazy=[stored(x, (chunk,) * x.ndim) for x in arrays], memory=3000)

    run(lambda xp, a: a.T @ a, np.full((5, 1), 6, np.int8))
    run(lambda xp, x: xp.einsum("ij,kj->ik", x, x), np.arange(6).reshape(2, 3))
    run(lambda xp, a, b: a @ b, np.ones((2, 1, 1, 3)), np.ones((3, 3, 1)))


def test_the_integer_kernel_does_not_overflow():
    g = ooc.asarray(np.full((1, 140000), 127, np.int8)).astype(np.float32)
    np.testing.assert_allclose((g @ g.T).compute(), np.float32([[127**2 * 140000]]), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("name", "shapes", "dtypes", "keywords"),
    [
        ("matmul", [(23,), (3, 23, 17)], "ff", {}),
        ("matmul", [(2, 1, 9, 11), (3, 11, 7)], "id", {}),
        ("matmul", [(19, 41), (41,)], "bb", {"dtype": np.int32}),
        ("matmul", [(9, 1), (1, 7)], "??", {}),
        ("matmul", [(4, 0), (0, 3)], "ff", {}),
        ("dot", [(3, 5, 7), (2, 7, 4)], "lf", {}),
        ("dot", [(), (5, 3)], "df", {}),
        ("inner", [(6, 31), (5, 31)], "FF", {}),
        ("outer", [(3, 4), (5,)], "Bb", {}),
        ("vdot", [(6, 10), (4, 15)], "DD", {}),
        ("vecdot", [(13, 1, 5), (13, 4, 5)], "Ff", {"axis": -3}),
        ("tensordot", [(5, 6, 7), (7, 3, 5)], "ll", {"axes": ([0, -1], [2, 0])}),
        ("tensordot", [(2, 3), (4,)], "ee", {"axes": 0}),
    ],
)
def test_products_of_two(name, shapes, dtypes, keywords):
    operands = [sample(shape, dtype, i) for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))]
    check(lambda xp, a, b: getattr(xp, name)(a, b, **keywords), *operands)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ii", [(9, 9)]),
        ("iji->ji", [(5, 3, 5)]),
        ("ba", [(3, 4)]),
        ("...ij,...jk", [(2, 1, 5, 7), (3, 7, 4)]),
        ("i...,i...->...", [(9, 4), (9,)]),
        ("ij,jk,kl,l->i", [(9, 11), (11, 13), (13, 7), (7,)]),
        ("ij,ij,ij->j", [(21, 5), (1, 5), (21, 1)]),
        ("ab, cd, -> ca", [(3, 4), (5, 6), ()]),
        ("ij,jk->ik", [(3, 1), (6, 2)]),
    ],
)
def test_einsum(subscripts, shapes):
    dtype = [np.int8, np.float64][len(subscripts) % 2]
    check(lambda xp, *xs: xp.einsum(subscripts, *xs), *(sample(s, dtype, i) for i, s in enumerate(shapes)))


def test_einsum_with_lists_of_labels():
    check(
        lambda xp, x: [xp.einsum(x, [30, 1], x, [0, 1]), xp.einsum(x, [..., 2], [2, ...])],
        sample((4, 5), "d"),
    )


def largest_value(x):
    return max(node.size for node in graph.walk([x._node]) if isinstance(node, graph.Apply))


def test_chains_take_the_cheap_order():
    a, b, c, v = (sample(shape, np.float64, i) for i, shape in enumerate([(30, 30)] * 3 + [(30,)]))
    for chain in (
        lambda xp, a, b, c, v: a @ b @ c @ v,
        lambda xp, a, b, c, v: v @ (a @ (b @ c).T),
        lambda xp, a, b, c, v: xp.dot(a.T @ a, v[:, None]),
    ):
        assert largest_value(chain(ooc, *map(ooc.asarray, (a, b, c, v)))) == 30
        check(chain, a, b, c, v)


def test_regrouping_leaves_alone_what_it_would_change_or_not_help():
    a = ooc.asarray(np.ones((30, 30), np.int8))
    assert largest_value(a @ a @ np.ones(30)) == 900  # The first product has to wrap.
    x = ooc.asarray(np.ones((1000, 4)))
    assert largest_value(x.T @ x @ np.ones(4)) == 16


def test_long_chains_and_repeated_squaring_stay_small():
    a = chain = square = ooc.asarray(np.eye(20))
    for _ in range(1200):
        chain = chain @ a
    for _ in range(40):
        square = square @ square
    assert largest_value(chain @ np.ones(20)) == 20
    assert len(graph.walk([(square @ np.ones(20))._node])) < 200


def test_covariance():
    x, w = np.random.default_rng(0).standard_normal((7, 40)), 1 + np.arange(40) % 3
    check(
        lambda xp, x: [
            xp.cov(x),
            xp.cov(x[0], x[1], bias=True),
            xp.cov(x[0]),
            xp.cov(x.T, rowvar=False, fweights=w, aweights=w / 2),
            xp.corrcoef(x),
        ],
        x,
    )
    check(lambda xp, z: xp.corrcoef(z), sample((3, 20), np.complex64))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: ooc.matmul(np.ones(1), np.ones(4))),
        (ValueError, lambda: ooc.matmul(2, np.ones(4))),
        (ValueError, lambda: ooc.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3)))),
        (TypeError, lambda: ooc.matmul(np.ones(4), np.ones(4), dtype=np.int32)),
        (ValueError, lambda: ooc.vecdot(np.ones((2, 1)), np.ones((2, 4)))),
        (ValueError, lambda: ooc.tensordot(np.ones((2, 1)), np.ones((4, 2)), 1)),
        (ValueError, lambda: ooc.einsum("ii", np.ones((1, 3)))),
        (ValueError, lambda: ooc.einsum("i->j", np.ones(3))),
        (ValueError, lambda: ooc.einsum("i,i", np.ones(3), np.ones(2))),
    ],
)
def test_bad_arguments(error, call):
    with pytest.raises(error):
        call()


@pytest.mark.parametrize("shape", [(144, 2), (3, 2), (144, 1), (144, 300)])
def test_a_sum_of_negative_zeros_is_zero(shape):
    a, b = np.zeros(shape), -np.ones(shape)
    assert (np.signbit(ooc.vecdot(a, b).compute()) == np.signbit(np.vecdot(a, b))).all()
