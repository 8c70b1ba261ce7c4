"""ooc.operator outside compiled code; callback_cases.py has the rest."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg as solvers
from numpy.testing import assert_allclose

import ooc
from ooc.blocks.formats.flat import FlatReader
from tests.support.linalg_matrices import normal

W = normal((70, 45), np.float32)
BUDGETS = ["10kB", "1MB"]


def stored(folder, values=W):
    np.save(folder / "w.npy", values)
    return ooc.open(folder / "w.npy")


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], FlatReader.read
    monkeypatch.setattr(
        FlatReader, "read", lambda self, box, out: (sizes.append(out.nbytes), read(self, box, out))
    )
    return sizes


@pytest.mark.parametrize("memory", BUDGETS)
@pytest.mark.parametrize("shape", [(45,), (2, 45, 2)])
def test_products_on_both_sides(tmp_path, memory, shape):
    op, x = ooc.operator(stored(tmp_path), memory=memory), normal(shape, seed=1).astype(np.float32)
    left = x if x.ndim == 1 else x.swapaxes(-1, -2)
    for got, expected in [
        (op @ jnp.asarray(x), W @ x),
        (jnp.asarray(left) @ op.T, left @ W.T),
        (left @ op.T, left @ W.T),
        (op.T @ (op @ x), W.T @ (W @ x)),
    ]:
        assert isinstance(got, jax.Array)
        assert_allclose(np.asarray(got), expected, rtol=1e-4, atol=1e-3, strict=True)


@pytest.mark.parametrize("memory", BUDGETS)
def test_derivatives_match_jax(tmp_path, memory):
    op, x = ooc.operator(stored(tmp_path), memory=memory), jnp.asarray(normal((4, 45), seed=1) / 8)

    def derivatives(w):
        def loss(v):
            return jnp.sum(jnp.sin(w @ v)) + jnp.sum((v @ w.T) ** 2)

        return (
            jax.grad(loss)(x[0]),
            jax.vmap(jax.grad(loss), in_axes=1)(x.T),
            jax.jvp(jax.grad(loss), (x[0],), (x[1],))[1],
        )

    for got, expected in zip(derivatives(op), derivatives(jnp.asarray(W)), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("memory", BUDGETS)
@pytest.mark.parametrize(("left", "right"), [("i1", "f4"), ("f8", "i4"), ("f4", "c8"), ("i4", "i4")])
def test_result_types_are_those_of_jax(tmp_path, memory, left, right):
    w, x = (W * 10).astype(left), jnp.arange(70).astype(right)
    got = ooc.operator(stored(tmp_path, w), memory=memory).T @ x
    assert_allclose(np.asarray(got), np.asarray(jnp.asarray(w).T @ x), rtol=1e-4, atol=1e-2, strict=True)


@pytest.mark.parametrize("memory", ["12kB", "1MB"])
def test_scipy_solvers(tmp_path, memory):
    a = W.T.astype(np.float64) @ W + 1000 * np.eye(45)
    a[0, 0] += 5000
    op, b = ooc.operator(stored(tmp_path, a), memory=memory), normal(45, seed=1)
    assert_allclose(solvers.cg(op, b, rtol=1e-12)[0], np.linalg.solve(a, b), rtol=1e-8)
    assert_allclose(solvers.eigsh(op, k=1, ncv=6)[0], np.linalg.eigvalsh(a)[-1:], rtol=1e-10)

    tall = (W + 1j * W[::-1] + 100 * np.eye(70, 45))[:, :20]
    op, b = ooc.operator(stored(tmp_path, tall), memory=memory), normal(70, seed=1) + 1j
    assert_allclose(solvers.lsqr(op, b, atol=1e-13, btol=1e-13)[0], np.linalg.lstsq(tall, b)[0], rtol=1e-8)


def test_a_matrix_that_fits_is_read_once(tmp_path, bytes_read):
    op = ooc.operator(stored(tmp_path), memory=2 * W.nbytes)
    for _ in range(3):
        jax.grad(lambda x: (op @ x).sum())(jnp.ones(45))
    assert sum(bytes_read) == W.nbytes


def test_an_expression_too_large_to_hold_reads_inputs_that_fit_once(tmp_path, bytes_read):
    g = np.random.default_rng(1).integers(3, size=(100, 80), dtype=np.int8)
    op = ooc.operator(stored(tmp_path, g) / 2, memory="40kB")
    for _ in range(3):
        assert_allclose(op.matvec(np.ones(80)), (g / 2).sum(axis=1))
    assert sum(bytes_read) == g.nbytes


def test_a_centred_matrix_takes_one_pass_for_each_product(tmp_path, bytes_read):
    w = stored(tmp_path)
    op = ooc.operator(w - w.mean(axis=0), memory="10kB")
    bytes_read.clear()
    assert_allclose(op @ jnp.ones(45), (W - W.mean(axis=0)).sum(axis=1), atol=1e-4)
    assert sum(bytes_read) == W.nbytes


def test_a_streaming_operator_pickles(tmp_path):
    w = stored(tmp_path)
    op = pickle.loads(pickle.dumps(ooc.operator(w - w.mean(axis=0), memory="10kB")))
    assert_allclose(op @ jnp.ones(45), (W - W.mean(axis=0)).sum(axis=1), atol=1e-4)


def test_the_matrix_is_freed_with_its_operator(tmp_path):
    op = ooc.operator(stored(tmp_path))
    jax.grad(lambda x, op=op: (op @ x).sum())(jnp.ones(45))
    values = weakref.ref(op._matrix._values)
    del op
    gc.collect()
    assert values() is None


def test_bad_input(tmp_path):
    w = stored(tmp_path)
    op = ooc.operator(w)
    for product in (lambda: op @ jnp.ones(70), lambda: jnp.ones(45) @ op, lambda: op @ 2.0):
        with pytest.raises(ValueError, match="contracted axis"):
            product()
    with pytest.raises(ValueError, match="45 rows"):
        op.matvec(np.ones(1))
    with pytest.raises(TypeError, match="to_jax"):
        op @ w.T
    with pytest.raises(ValueError, match="takes a matrix"):
        ooc.operator(np.ones(3))
    with pytest.raises(TypeError, match=r"ooc\.open"):
        ooc.operator(tmp_path / "w.npy")
