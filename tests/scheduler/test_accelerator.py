"""What a GPU gets wrong unless it is told otherwise. These run on JAX's default device, whatever it is."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from ooc.kernel import jax_precision
from tests.support.genotype_data import random_calls, write_bed
from tests.support.interrupting import X, interrupt, run

rng = np.random.default_rng(0)
A, B = rng.standard_normal((2, 256, 256), np.float32)


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


PRODUCTS = {
    "matmul": lambda a, b: a @ b,
    "map_tiles": lambda a, b: ooc.map_tiles(lambda x: x @ B, a, whole_axes=1),
    "jit": ooc.jit(jnp.dot),
    "inside a loop": ooc.jit(
        lambda a, b: jax.lax.while_loop(lambda s: s[0], lambda s: (False, s[1] @ b), (True, a))[1]
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_true_float32_by_default(name):
    with jax.default_matmul_precision(None):
        found = PRODUCTS[name](ooc.asarray(A), ooc.asarray(B)).compute()
    assert relative_error(found, A.astype(float) @ B) < 2e-6


def test_only_an_accelerator_is_asked_for_the_highest_precision():
    asked = [jax_precision("highest", *platforms) for platforms in (["cpu"], ["gpu"], ["cpu", "cuda"])]
    assert asked == ["default", "highest", "highest"]


def test_fast_products_keep_eight_bits():
    assert relative_error((ooc.asarray(A) @ B).compute(precision="fast"), A.astype(float) @ B) < 2**-8


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_division_and_roots_round_to_nearest(dtype):
    x, y = (np.ldexp(m, rng.integers(-50, 50, m.shape)).astype(dtype) for m in (A, B))
    lazy = ooc.asarray(x)
    found = ooc.compute(lazy / y, ooc.reciprocal(lazy), lazy**-1, ooc.sqrt(abs(lazy)))
    for ours, theirs in zip(found, (x / y, 1 / x, 1 / x, np.sqrt(abs(x))), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("samples", [3, 61, 130])
def test_integer_products_of_odd_sizes(tmp_path, samples):
    calls = random_calls(samples, 150)
    weights = rng.integers(-128, 128, (samples, 2), np.int8)
    for g in (ooc.asarray(calls), ooc.open(f"{write_bed(tmp_path / 'g', calls)}.bed")):
        found = ooc.compute(*(ooc.matmul(x.T, weights, dtype=np.int32) for x in (g, g < 0)))
        for ours, x in zip(found, (calls, calls < 0), strict=True):
            np.testing.assert_array_equal(ours, x.T.astype(np.int32) @ weights, strict=True)


def test_sums_into_few_places_repeat_their_bits():
    places, weights = (
        rng.integers(5, size=10**5),
        rng.standard_normal(10**5) * 10.0 ** rng.integers(9, size=10**5),
    )
    runs = [ooc.bincount(ooc.asarray(places), weights).compute() for _ in range(4)]
    np.testing.assert_allclose(runs[0], np.bincount(places, weights), rtol=1e-9)
    assert all(a.tobytes() == b.tobytes() for a, b in itertools.pairwise(runs))


def test_states_on_the_device_are_checkpointed(tmp_path):
    values, options = np.tile(X, (12, 1)), {"memory": "100kB", "device_memory": "60kB"}

    def gram(x):
        return x.T @ x

    whole, work = run(gram, tmp_path / "whole.zarr", values, **options)
    interrupt(gram, tmp_path / "y.zarr", values=values, limit=0.8 * work, **options)
    resumed, rest = run(gram, tmp_path / "y.zarr", values, **options)

    assert rest < 0.35 * work
    assert resumed.tobytes() == whole.tobytes()
    np.testing.assert_allclose(resumed, gram(values), rtol=1e-4, atol=1e-3)
