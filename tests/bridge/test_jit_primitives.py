"""Each rule of `ooc.jit` gives JAX's values and types, in tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ooc

rng = np.random.default_rng(0)
X = rng.normal(size=(23, 18)).astype(np.float32)
CUBE = rng.normal(size=(7, 6, 9)).astype(np.float32)
INTEGERS = rng.integers(-4, 5, size=X.shape).astype(np.int32)
ODD = np.where(INTEGERS == 0, np.nan, np.where(INTEGERS == 4, 1e20, X)).astype(np.float32)
ODD[INTEGERS == 1] = -np.nan
# Repeated, negative and out of range.
ROWS = np.array([3, 3, -1, 22, 23, -40, 0, 99, 7, 3], np.int32)
LABELS = rng.integers(-2, 21, size=23).astype(np.int32)


def with_gradient(f):
    def both(x, *rest):
        y, back = jax.vjp(lambda x: f(x, *rest), x)
        return y, back(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape))

    return both


TILED = {
    "integer division": (lambda i: (7 // i, i % 3, lax.div(i, i - 1), i << 2, i / 2), INTEGERS),
    "casts": (lambda x: (x.astype(jnp.int8), x.astype(bool), x.view(jnp.uint32), x.round()), ODD),
    "nan": (lambda x: (x.max(0), x.argmin(1), jnp.maximum(x, 0), jnp.isnan(x).any(1)), ODD),
    "complex": (lambda x: (jnp.exp(1j * x).conj().sum(0), abs(x + 2j)), X),
    "small integers": (lambda i: (i.astype(jnp.int8).T @ (50 * i).astype(jnp.int8), (i > 0).sum()), INTEGERS),
    "batched product": (with_gradient(lambda c: jnp.einsum("ibk,jbk->bji", c, c[:5])), CUBE),
    "outer product": (lambda x: jnp.einsum("i,j->ij", x[0], x[:, 0]), X),
    "moves": (
        with_gradient(lambda c: jnp.tile(c.transpose(2, 0, 1).reshape(18, 21)[::-2, 3:], (2, 1))),
        CUBE,
    ),
    "stacks": (with_gradient(lambda x: jnp.stack(jnp.unstack(x[:3] * 2)[::-1], 1)), X),
    "pad": (lambda x: lax.pad(x, 5.0, [(-3, 2, 1), (2, -4, 2)]), X),
    "running": (lambda x: (lax.cumsum(x, 0, reverse=True), x.cumprod(1), lax.cummax(x, 1), x.prod(0)), X),
    "sort": (lambda x: (jnp.sort(x, 1), jnp.argsort(x, 1)), ODD),
    "top_k": (lambda x: lax.top_k(x, 3), ODD),
    "rows": (with_gradient(lambda x, i: x[i]), X, ROWS),
    "filled columns": (with_gradient(lambda x, i: jnp.take(x, i.reshape(2, 5), axis=1)), X, ROWS),
    "clipped rows": (with_gradient(lambda x, i: x.at[i, :5].get(mode="clip")), X, ROWS),
    "points": (with_gradient(lambda c, i: c[i, :, i[::-1]]), CUBE, ROWS),
    "labels": (with_gradient(lambda x, i: jnp.take_along_axis(x, i[:, None], 1)), X, LABELS),
    "several per lane": (with_gradient(lambda x, i: jnp.take_along_axis(x, i[:4] * 7, 0)), X, INTEGERS),
    "windows": (with_gradient(jax.vmap(lambda row, i: lax.dynamic_slice(row, [i], [4]))), X, LABELS),
    "dynamic slice": (with_gradient(lambda x, i: lax.dynamic_slice(x, (i[3], i[0]), (5, 7))), X, ROWS),
    "set": (lambda x, i: (x.at[i].set(x[:10] * 2), x.at[2:5, 1].set(0)), X, ROWS),
    "add": (lambda x, i: (x.at[:, i].subtract(1.0), jax.ops.segment_sum(x[:10], i, 30)), X, ROWS),
    "diagonal": (lambda x: (jnp.diagonal(x, 1), jnp.tril(x)), X),
    "empty": (lambda x: (x[:0].sum(0), x[:, :0] @ x[:0], jnp.concatenate([x[:0], x]), x[:0] + 1), X),
    "cond": (lambda x: [lax.cond(s * x.sum() > 0, jnp.sin, lambda x: 2 * x, x) for s in (1, -1)], X),
    "scan": (
        with_gradient(lambda c: lax.scan(lambda s, a: (s * a + c[0], s), c[1], c[:3], reverse=True)[1]),
        CUBE,
    ),
}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * (ours.dtype.kind in "fc"))


@pytest.mark.parametrize("case", TILED)
def test_a_tiled_rule_matches_jax(case):
    f, *arguments = TILED[case]
    lazy = ooc.jit(f)(*map(ooc.asarray, arguments))
    results = sum(leaf.nbytes for leaf in jax.tree.leaves(lazy))
    # On a GPU, JAX leaves it open which of two updates to one place wins.
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(f)(*arguments)
    assert_same(ooc.compute(lazy, memory=results + 6000)[0], expected)


def spd(x):
    return x.T @ x + jnp.eye(x.shape[1])


WHOLE = {
    "linear algebra": lambda x: (jnp.linalg.solve(spd(x), x[0]), jnp.linalg.eigvalsh(spd(x))),
    "long scan": jax.grad(lambda x: lax.scan(lambda s, a: (jnp.tanh(s + a), s.sum()), x[0], x)[1].sum()),
    "while": lambda x: lax.while_loop(lambda s: s[1].max() < 99, lambda s: (s[0] + 1, 2 * s[1]), (0, x)),
    "untaken endless loop": lambda x: lax.cond(
        x.max() > 0, lambda: 1.0, lambda: lax.while_loop(lambda s: s > 0, lambda s: s, x.max())
    ),
    "callback": lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x * 2) + 1,
}


@pytest.mark.parametrize("case", WHOLE)
def test_any_other_primitive_runs_in_jax_if_it_fits(case):
    assert_same(ooc.compute(ooc.jit(WHOLE[case])(ooc.asarray(X)))[0], jax.jit(WHOLE[case])(X))
