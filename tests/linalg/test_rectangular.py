"""QR, the SVD and least squares, on tall and wide matrices."""

import re

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError

import ooc
from ooc import linalg
from tests.support.linalg_matrices import graded, is_orthonormal, normal, roundings, with_singular_values

TALL, MEMORY = (600, 12), "50kB"


def structured():
    """Zero and repeated columns, and so many zero rows that rounding leads nowhere new."""
    a = np.zeros(TALL)
    a[0], a[1, ::3] = 1, 2
    a[:, 4] = 0
    return a


@pytest.mark.parametrize(
    "a",
    [
        with_singular_values(TALL, graded(12, 1e10)),
        with_singular_values(TALL, graded(12, 1e5), "f4"),
        normal(TALL, "f4") * np.geomspace(1e-25, 1e25, 12, dtype="f4"),
        structured(),
        normal((12, 600), "c8"),
        with_singular_values((200, 26), graded(26, 1e10)),
        np.hstack([structured()[:200], structured()[:200], np.ones((200, 2))]),
    ],
    ids=["graded", "float32", "scaled", "structured", "wide", "panels", "dependent panels"],
)
def test_qr_is_orthonormal_and_accurate_in_each_column(a):
    q, r = ooc.compute(*linalg.qr(a, memory=MEMORY))
    assert q.dtype == r.dtype == a.dtype
    assert q.shape == (len(a), min(a.shape))
    assert is_orthonormal(q)
    assert not np.tril(r, -1).any()
    assert (abs(q @ r - a).max(axis=0) <= 100 * np.finfo(a.dtype).eps * abs(a).max(axis=0)).all()


@pytest.mark.parametrize("memory", [MEMORY, "1GB"])
def test_r_is_scipys_with_a_positive_diagonal(memory):
    a = normal(TALL)
    expected = scipy.linalg.qr(a, mode="economic")[1]
    expected *= np.sign(expected.diagonal())[:, None]
    np.testing.assert_allclose(linalg.qr(a, "r", memory=memory), expected, atol=1e-12)


@pytest.mark.parametrize("memory", [MEMORY, "1GB"])
def test_complete_factors(memory):
    a = normal((30, 12))
    u, s, vh = ooc.compute(*linalg.svd(a, memory=memory))
    assert u.shape == (30, 30)
    assert is_orthonormal(u)
    assert roundings((u[:, :12] * s) @ vh, a) < 50


@pytest.mark.parametrize(("shape", "dtype", "condition"), [(TALL, "f8", 1e10), (TALL[::-1], "c8", 1e3)])
def test_svd_matches_scipy(shape, dtype, condition, tmp_path):
    a = with_singular_values(shape, graded(12, condition), dtype)
    stored = ooc.asarray(a).store(tmp_path / "a.zarr", chunks=(50, 5) if shape == TALL else (5, 50))
    u, s, vh = ooc.compute(*linalg.svd(stored, full_matrices=False, memory=MEMORY))
    assert (u.dtype, s.dtype, vh.dtype) == (dtype, a.real.dtype, dtype)
    assert roundings(s, scipy.linalg.svdvals(a)) < 20
    assert is_orthonormal(u)
    assert is_orthonormal(vh.T)
    assert roundings((u * s) @ vh, a) < 50


@pytest.mark.parametrize("chunks", [(1, 1), (2, 3), None])
def test_singular_values_need_no_single_column_of_chunks(chunks):
    a = ooc.asarray([[1, 2, 2, 0], [0, 0, 0, 5]], chunks=chunks)
    np.testing.assert_allclose(linalg.svdvals(a, memory="4kB"), [5.0, 3.0], strict=True)


def test_a_hermitian_matrix_is_read_from_its_lower_triangle():
    a = np.array([[2, 99], [1, -3]])
    found = linalg.svd(a, compute_uv=False, hermitian=True)
    np.testing.assert_allclose(found, np.linalg.svd(a, compute_uv=False, hermitian=True))


@pytest.mark.parametrize(
    ("a", "columns", "rcond", "memory"),
    [
        (normal(TALL), (), None, MEMORY),
        (normal(TALL[::-1]), (), None, MEMORY),
        (with_singular_values(TALL, [3, 2, 1]), (), None, MEMORY),
        (with_singular_values((4, 9), [3, 2, 1e-4], "c16"), (2,), 1e-3, "1GB"),
        (np.zeros((3, 2)), (), None, "1GB"),
        (np.zeros((0, 2)), (), None, "1GB"),
    ],
    ids=["tall", "wide", "low rank", "cut off", "zero", "empty"],
)
def test_lstsq_gives_all_of_numpys_results(a, columns, rcond, memory):
    b = normal((len(a), *columns), seed=5)
    found = ooc.compute(*linalg.lstsq(a, b, rcond, memory=memory))
    for actual, expected in zip(found, np.linalg.lstsq(a, b, rcond), strict=True):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_lstsq_does_not_square_the_condition_number():
    a, x = with_singular_values(TALL, graded(12, 1e10)), normal(12)
    np.testing.assert_allclose(linalg.lstsq(a, a @ x, memory=MEMORY)[0], x, atol=1e-5)


def test_a_refusal_names_a_budget_that_is_enough():
    a = normal((24, 12))
    with pytest.raises(ooc.MemoryBudgetError, match=r"12 x 12.*truncated_svd") as refusal:
        linalg.svd(a, full_matrices=False, memory="5kB")
    enough = re.search(r'Pass memory="(.*?)"', str(refusal.value))[1]
    np.testing.assert_allclose(linalg.svd(a, full_matrices=False, memory=enough).S, scipy.linalg.svdvals(a))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_matrices_give_numpys_shapes(shape):
    a = np.ones(shape)
    for name, arguments in [("qr", ()), ("qr", ("complete",)), ("svd", ()), ("svd", (False,))]:
        found, expected = (getattr(module, name)(a, *arguments) for module in (linalg, np.linalg))
        assert [x.shape for x in found] == [x.shape for x in expected]


def test_refusals():
    with pytest.raises(ooc.MemoryBudgetError, match="full_matrices=False"):
        linalg.svd(ooc.ones((10**6, 2)), memory="1MB")
    with pytest.raises(ValueError, match="mode"):
        linalg.qr(np.eye(2), "raw")
    a = normal(TALL)
    a[599, 11] = np.nan
    for memory in (MEMORY, "1GB"):
        with pytest.raises(LinAlgError, match="NaN"):
            linalg.qr(a, memory=memory)
