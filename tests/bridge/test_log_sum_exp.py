"""A sum of exponentials along a long axis takes the same pass as the maximum that keeps it in range."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ooc
from tests.support.measuring import stored

X = np.random.default_rng(0).normal(0, 30, (7, 5003)).astype("f4")
X[1], X[2, :4000], X[3, 4500], X[4, 17] = -np.inf, -np.inf, np.inf, np.nan
X[2] -= 900
X[5] += np.linspace(0, 2000, X.shape[1], dtype="f4")

# Each with its number of passes.
FUNCTIONS = {
    "logsumexp": (lambda x: jax.nn.logsumexp(x, 1), 1),
    "of the transpose": (lambda x: jax.nn.logsumexp(x.T[None], 1, keepdims=True), 1),
    "of everything": (lambda x: jax.nn.logsumexp(x[5:]), 2 / 7),
    "cross-entropy": (lambda x: optax.softmax_cross_entropy_with_integer_labels(x, np.arange(7) * 700), 1),
    "log_softmax": (jax.nn.log_softmax, 2),
    "a floor under the maximum": (lambda x: jnp.exp(x - x.max(1, keepdims=True, initial=-800.0)).sum(1), 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_passes_and_values_where_no_row_fits(name, tmp_path):
    (function, passes), x = FUNCTIONS[name], stored(tmp_path / "x", X, (1, 500))
    result = ooc.jit(function)(x)
    assert ooc.explain(result, memory="30kB").bytes_read <= 1.15 * passes * X.nbytes
    found = result.store(tmp_path / "y.zarr", memory="30kB")
    np.testing.assert_allclose(found, jax.jit(function)(X), rtol=1e-5, atol=1e-5)


def test_an_offset_that_varies_along_the_axis_is_left_alone():
    def function(x):
        return jnp.exp(x - x.max(0)).sum(1)

    np.testing.assert_allclose(ooc.jit(function)(X[5:]).compute(), function(X[5:]), rtol=1e-5)
