"""A reduction that is broadcast back stays in the kernel where its axis fits a tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import ooc
from tests.support.interrupting import interrupt, run
from tests.support.measuring import bytes_read, stored, unwritten, whole_numbers

X = whole_numbers((3001, 24), "f8") / 4
W = whole_numbers((24, 5), "f8", seed=1) / 8
MEMORY = "200kB"


def softmax(xp, x, axis=-1):
    e = xp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def k_means_step(xp, x):
    nearest = ((x * x).sum(1)[:, None] - 2 * x @ W + (W * W).sum(0)).argmin(1)
    members = (nearest[:, None] == np.arange(5)).astype("f8")
    return members.T @ x / members.sum(0)[:, None]


ONE_PASS = {
    "softmax": softmax,
    "softmax of the transpose": lambda xp, x: softmax(xp, x.T, 0),
    "layer norm": lambda xp, x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True),
    "a norm of centred rows": lambda xp, x: abs(x - x.mean(1, keepdims=True)).max(1).sum(),
    "two products": lambda xp, x: x.T @ xp.tanh(x @ W),
    "k-means": k_means_step,
    "running shares": lambda xp, x: xp.cumsum(abs(x) + 1, axis=1) / (abs(x) + 1).sum(1, keepdims=True),
    "sorted and centred": lambda xp, x: xp.sort(x, axis=1) - x.mean(1, keepdims=True),
}


@pytest.fixture(scope="module")
def x(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("lanes") / "x", X, (100, 24))


@pytest.mark.parametrize("name", ONE_PASS)
def test_one_pass_where_a_row_fits(name, x, tmp_path, monkeypatch):
    result = ONE_PASS[name](ooc, x)
    plan = ooc.explain(result, memory=MEMORY)
    with bytes_read(monkeypatch) as sizes:
        found = result.store(tmp_path / "y.zarr", memory=MEMORY)
    assert sum(sizes) == plan.bytes_read == X.nbytes
    assert plan.bytes_written == result.nbytes
    np.testing.assert_allclose(found.compute(), ONE_PASS[name](np, X), rtol=1e-10, atol=1e-12)


def test_a_row_that_does_not_fit_takes_more_passes(x):
    result = softmax(ooc, x, 0)[:, :3]
    assert len(ooc.explain(result, memory="20kB").stages) > 1
    np.testing.assert_allclose(result.persist(memory="20kB").compute(), scipy.special.softmax(X, 0)[:, :3])


@pytest.mark.parametrize(
    "job",
    [
        lambda xp, s: s - s.max(1),
        lambda xp, s: s - s.max(0)[:, None] * s.min(1),
        lambda xp, s: (s - s.sum(0)) @ (s - s.sum(1)).T,
        lambda xp, s: s @ (s @ s[0])[:, None] + s.T.argmax(1)[:, None],
        lambda xp, s: (s[:, :, None] * s[:, None, :]).max((0, 2))[:, None] + s,
    ],
)
def test_axes_of_equal_length_are_not_confused(job):
    square = X[:24]
    for memory in ("30kB", "1MB"):
        np.testing.assert_allclose(job(ooc, ooc.asarray(square)).compute(memory=memory), job(np, square))


def test_the_gradient_of_a_logistic_regression_takes_one_pass(tmp_path):
    x, y, w = X.astype("f4"), np.sign(X[:, 0]).astype("f4"), W[:, 0].astype("f4")
    gradient = jax.grad(lambda w, x, y: jnp.mean(jnp.logaddexp(0, -y * (x @ w))))
    lazy = ooc.jit(gradient)(w, stored(tmp_path / "x", x, (100, 24)), y)
    assert ooc.explain(lazy, memory=MEMORY).bytes_read == x.nbytes
    np.testing.assert_allclose(lazy.compute(memory=MEMORY), gradient(w, x, y), atol=1e-6)


def attention(q, k, v):
    return jax.nn.softmax(q @ k.T / 8) @ v


attention_gradient = jax.grad(lambda *qkv: (attention(*qkv) ** 2).sum(), (0, 1, 2))


@pytest.mark.parametrize("function", [attention, attention_gradient])
def test_attention_writes_no_scores(function, tmp_path):
    large = jax.tree.leaves(
        ooc.jit(function)(*(unwritten(tmp_path / n, (16000, 64), (2048, 64)) for n in "qkv"))
    )
    # The scores would take 1 GB.
    assert ooc.explain(*large, memory="64MB").bytes_written < 2 * sum(x.nbytes for x in large)

    qkv = [whole_numbers((301, 8), seed=seed) for seed in range(3)]
    small = jax.tree.leaves(ooc.jit(function)(*qkv))
    assert ooc.explain(*small, memory="400kB").spill_bytes == 0
    for found, expected in zip(
        ooc.compute(*small, memory="400kB"), jax.tree.leaves(function(*qkv)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=1e-4)


def test_a_job_with_lanes_resumes(tmp_path):
    def job(x):
        return ONE_PASS["two products"](ooc, x)

    interrupt(job, tmp_path / "y.zarr", values=X, limit=0.8 * X.size, memory=MEMORY, device="cpu")
    found, read = run(job, tmp_path / "y.zarr", X, memory=MEMORY, device="cpu")
    assert read < X.size / 2
    np.testing.assert_allclose(found, ONE_PASS["two products"](np, X))
