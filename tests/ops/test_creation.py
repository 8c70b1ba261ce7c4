"""Arrays that are made from nothing, random ones included."""

import jax
import numpy as np
import pytest
import scipy.stats

import ooc
from ooc.ops.random import philox
from tests.support.numpy_oracle import assert_computes_to, assert_same, outcome

CALLS = [
    "zeros((2, 0))", "zeros(-1)", "zeros(2.5)", "ones((), bool)", "full((2, 3), 2**40)",
    "full((2, 3), [1.5, 2, 3], 'i1')", "full(2, 300, 'i1')", "full(2, np.nan)", "zeros_like([[1, 2]])",
    "ones_like([1j], shape=3)", "full_like([1, 2], 2.7)", "eye(3, 5, -1, int)", "eye(0)", "tri(4, 3, 1)",
    "identity(3, int)", "zeros_like([1, 2], 'f4', 'C')", "copy([1, 2], order='F')",
    "arange(5)", "arange(5, 1)", "arange(10, -10, -3, 'i1')", "arange(2**62, 2**62 + 3)",
    "arange(2**64 - 3, 2**64 - 1, dtype='u8')", "arange(1, 1.3, 0.1)", "arange(0.5, 9, 1.5, int)",
    "arange(0, 5, 0.3, 'f4')", "arange(np.int8(3))", "arange(3, 4)", "arange(np.nan)", "arange(1, 2, np.inf)",
    "linspace(0, 1, 7)", "linspace(-5, 5, 4, False, dtype=int)", "linspace(2, 3, 2, retstep=True)",
    "linspace(0, 1, 0)", "linspace(2, 3, 1)", "linspace([0, 1], 2j, 3, axis=1)", "linspace(0, 1, -1)",
    "logspace(0, 3, 4)", "meshgrid([1, 2], [3.0, 4, 5], [6])",
    "meshgrid([1, 2], [3, 4, 5], indexing='ij', sparse=True)", "asarray([300], 'i1')",
    "asarray([[1], [2, 3]])", "asarray([2**63 + 1], 'u8')", "asarray([1], copy=False)",
    "from_dlpack(np.arange(3))",
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS)
def test_creation(call):
    want, got = (outcome(eval, f"xp.{call}", {"xp": xp, "np": np}) for xp in (np, ooc))
    if isinstance(want, type):
        assert got is want
    else:
        assert_computes_to(
            got, np.array(want) if np.isscalar(want) else want, 1e-6 if "f4" in call else 1e-14
        )


def test_created_arrays_read_nothing():
    n = 10**6
    x = ooc.eye(n) + ooc.empty((n, n)) + ooc.linspace(0, 1, n) + ooc.random.default_rng(0).random((n, n))
    assert ooc.explain(x.sum(), memory="100MB").bytes_read == 0


def test_philox_gives_the_published_vectors():
    # From the known-answer tests of Random123.
    with jax.enable_x64(True):
        position = np.uint64([0, 2**64 - 1, 0x85A308D3_243F6A88])
        stream = np.uint64([0, 2**64 - 1, 0x03707344_13198A2E])
        key = np.uint64([0, 2**64 - 1, 0x299F31D0_A4093822])
        low, high = jax.jit(philox)(position, stream, key)
    assert low.tolist() == [0xE169C58D_6627E8D5, 0x41C83B0E_408F276D, 0x94FDCCEB_D16CFE09]
    assert high.tolist() == [0x9B00DBD8_BC57AC4C, 0x6D5451FD_A20BC7C6, 0x24126EA1_5001E420]


@pytest.mark.parametrize(
    ("method", "arguments", "distribution"),
    [
        ("random", {"dtype": np.float32}, scipy.stats.uniform()),
        ("uniform", {"low": -2, "high": 3}, scipy.stats.uniform(-2, 5)),
        ("standard_normal", {"dtype": np.float32}, scipy.stats.norm()),
        ("normal", {"loc": 3, "scale": 2}, scipy.stats.norm(3, 2)),
        # Taking a remainder would make the first third twice as likely.
        ("integers", {"low": 3 * 2**62, "dtype": np.uint64}, scipy.stats.uniform(0, 3.0 * 2**62)),
        ("integers", {"low": -(2**63), "high": 2**63}, scipy.stats.uniform(-(2.0**63), 2.0**64)),
    ],
)
def test_random_values_follow_their_distribution_at_any_tiling(method, arguments, distribution):
    x = getattr(ooc.random.default_rng(5), method)(size=(150, 130), **arguments)
    values = x.compute()
    assert values.dtype == getattr(np.random.default_rng(), method)(size=1, **arguments).dtype
    assert scipy.stats.kstest(values.ravel().astype(float), distribution.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1]) < 0.03
    assert_same(x.T[5:, ::-3].compute(memory=x.nbytes // 3 + 10_000), values.T[5:, ::-3])


def test_random_values_depend_on_seed_and_order_of_calls():
    first, again, other = (ooc.random.default_rng(seed) for seed in (1, 1, 2))
    a, b, same_a, same_b, c = (rng.random(9).compute() for rng in (first, first, again, again, other))
    assert_same(np.stack([a, b]), np.stack([same_a, same_b]))
    assert len({*a, *b, *c}) == 27


def test_integers_reach_both_ends_exactly():
    rng, low = ooc.random.default_rng(0), np.array([[-3], [2**62]])
    values = rng.integers(low, low + 4, (2, 3000), endpoint=True).compute() - low
    assert set(values.ravel()) == {0, 1, 2, 3, 4}
    assert scipy.stats.chisquare(np.bincount(values.ravel())).pvalue > 1e-3
    assert set(rng.integers(2, size=50, dtype=bool).tolist()) == {False, True}


@pytest.mark.parametrize(
    "call",
    [
        "integers(3, 3)",
        "integers(300, dtype='i1')",
        "integers(3, dtype=float)",
        "normal(0, -1)",
        "random(-1)",
        "normal([1, 2], size=3)",
        "random(dtype=int)",
        "uniform(0, np.inf)",
    ],
)
def test_random_errors_are_numpys(call):
    want, got = (outcome(eval, f"xp.random.default_rng(0).{call}", {"xp": xp, "np": np}) for xp in (np, ooc))
    assert got is want
