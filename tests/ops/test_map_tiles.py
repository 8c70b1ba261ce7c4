"""`map_tiles` against the same function on the whole arrays."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from tests.support.numpy_oracle import SMALL, assert_close, sample

X = sample((37, 12), np.float32)
W = sample((12, 5), np.float32)


@pytest.mark.parametrize(
    ("f", "arrays", "whole"),
    [
        (jax.nn.softmax, [X], (1,)),
        (lambda t: jnp.fft.rfft(t, axis=0), [X], 0),
        (lambda t: jax.nn.relu(t @ W), [X], (-1,)),
        (lambda t, w: t @ w.T, [X, W.T[:1]], (0, 1)),
        (lambda t, row, column: t * row + column, [X, X[0], X[:, :1]], ()),
        (lambda t: {"mean": t.mean(1), "at": t.argmax(1), "sorted": jnp.sort(t)}, [X], (1,)),
        (lambda t: jnp.take_along_axis(t, jnp.argsort(t)[:, :2], 1), [X], (1,)),
        (jax.vmap(lambda row: jnp.convolve(row, W[0])), [X], (1,)),
        (lambda t: jax.lax.map(jnp.cumsum, t), [X], (1,)),
        (lambda t: t + 1, [np.array([2**40])], ()),
        (jnp.sin, [X[:0]], ()),
        (lambda t: jnp.nanvar(t, 1) + jnp.median(t, 1) / t.shape[1], [X], (1,)),
    ],
)
def test_tiles_give_what_the_whole_would(f, arrays, whole):
    with jax.enable_x64(True):
        expected = f(*map(jnp.asarray, arrays))
    result = ooc.map_tiles(f, *arrays, whole_axes=whole)
    jax.tree.map(lambda x, wanted: assert_close(x.compute(memory=3 * SMALL), wanted), result, expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.normal(key, (12, 3)),
        lambda key: jax.random.randint(key, (12, 3), 0, 9),
        lambda key: jax.random.bernoulli(key, 0.5, (12, 3)),
        lambda _: jax.random.uniform(jax.random.PRNGKey(-1), (12, 3), np.float32),
    ],
)
def test_random_numbers_are_those_of_jax(draw):
    def f(t):
        return t @ draw(jax.random.key(0))

    result = pickle.loads(pickle.dumps(ooc.map_tiles(f, X, whole_axes=1)))
    np.testing.assert_allclose(result.compute(), np.asarray(jax.jit(f)(X)), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("f", "dtype"),
    [
        (lambda t: t + jax.random.normal(jax.random.key(0), (12,)), "f8"),
        (lambda t: t.astype("f8") + jax.random.normal(jax.random.key(0), (12,)), "f4"),
        (lambda t: t.astype(int) << 31 >> 31, "f4"),
    ],
)
def test_values_that_64_bits_change_come_with_a_warning(f, dtype):
    with pytest.warns(UserWarning, match="dtype=") as caught:
        assert ooc.map_tiles(f, X.astype(dtype), whole_axes=1).dtype.itemsize == 8
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_draw_with_a_type_and_x64_mode_need_no_warning():
    def f(t, dtype=np.float32):
        return t + jax.random.normal(jax.random.key(0), (12,), dtype)

    assert_close(ooc.map_tiles(f, X.astype("f8") * 0, whole_axes=1).compute(), np.float64(f(X * 0)))
    with jax.enable_x64(True):
        lazy, expected = ooc.map_tiles(lambda t: f(t, float), X, whole_axes=1), f(X, float)
    assert_close(lazy.compute(), expected)


def test_it_fuses_and_can_be_sliced(stored):
    y = ooc.map_tiles(lambda t: jnp.cumsum(t, 1), stored(X, (8, 12)) * 2, whole_axes=1)
    plan = ooc.explain(y.sum(0), memory=SMALL)
    assert (len(plan.stages), plan.bytes_read) == (1, X.nbytes)
    assert_close(y[::3, 5:].compute(memory=SMALL), np.cumsum(2 * X, 1)[::3, 5:])


@pytest.mark.parametrize(
    "f",
    [
        lambda t: t - t.mean(0),
        lambda t: t / t.sum(),
        lambda t: jnp.cumsum(t, 0),
        lambda t: jnp.sort(t, 0),
        lambda t: t[::-1],
        lambda t: t - t[0],
        lambda t: jnp.roll(t, 1, 0),
        lambda t: t @ t.T @ t,
        lambda t: jnp.fft.fft2(t),
        lambda t: t + jnp.arange(len(t))[:, None],
        lambda t: t + jax.random.normal(jax.random.key(0), t.shape),
        lambda t: jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(12, t.dtype), t)[1],
        lambda t: t + X,
        lambda t: t.T,
        lambda t: t / t.shape[0],
        lambda t: t * t.size**-0.5,
    ],
)
def test_mixing_along_a_cut_axis_is_refused(f):
    with pytest.raises(ValueError, match="whole_axes"):
        ooc.map_tiles(f, X, whole_axes=1)


def test_closures_keep_their_own_values_and_pickle():
    results = []
    for scale in (np.float32([1] * 12), np.float32([2] * 12)):
        results.append(ooc.map_tiles(lambda t: t * scale, X, whole_axes=1))  # noqa: B023
    once, twice = ooc.compute(*pickle.loads(pickle.dumps(results)))
    assert_close(once, X)
    assert_close(twice, 2 * X)


def test_only_a_function_that_can_be_fingerprinted_resumes():
    first, second = (ooc.map_tiles(lambda t: t + 1, X)._node for _ in range(2))
    assert first == second
    assert first.kernel.resumable
    assert not ooc.map_tiles(lambda t: jax.pure_callback(np.sin, t, t), X)._node.kernel.resumable


SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, ooc

def scaled(factor):
    weights = np.arange(12 * 500, dtype=np.float32).reshape(12, 500)
    weights[5, 250] *= factor
    return jax.jit(lambda t: jax.nn.softmax(t @ weights))

for factor in (1, 2):
    kernel = ooc.map_tiles(scaled(factor), ooc.ones((37, 12), "f4"), whole_axes=1)._node.kernel
    print(kernel.resumable, repr(kernel))
"""


def test_fingerprints_hold_in_another_process_and_follow_the_closure(tmp_path):
    outputs = []
    for name, comment in (("first.py", ""), ("moved.py", "# An edit that changes no value.\n")):
        (tmp_path / name).write_text(comment + SCRIPT)
        run = subprocess.run([sys.executable, tmp_path / name], capture_output=True, text=True, check=True)
        outputs.append(run.stdout.splitlines())
    assert outputs[0] == outputs[1]
    once, twice = outputs[0]
    assert once != twice and once.startswith("True")
