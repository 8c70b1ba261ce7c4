"""No rewrite by the compiler changes a NaN, an infinity or the sign of a zero, and fusion is kept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from ooc.scheduler.runtime import compiler


def grid(dtype, width=None):
    """Every pair of awkward values: as two square matrices, or with each pair along a row of `width`."""
    info = jnp.finfo(dtype)
    large, root = float(info.max) / 2, float(info.max) ** 0.5 * 4
    values = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -2, 49, 1000, root, -root, large], dtype)
    x, y = np.meshgrid(values, values)
    return (x, y) if width is None else (part.reshape(-1, 1).repeat(width, 1) for part in (x, y))


def assert_agrees(expression, x, y):
    function = eval(f"lambda xp, x, y: {expression}")
    with np.errstate(all="ignore"):
        want = np.asarray(function(np, x, y))
    got = function(ooc, ooc.asarray(x), ooc.asarray(y)).compute()
    assert got.dtype == want.dtype
    info = jnp.finfo(want.dtype)
    got, want = got.astype(float), want.astype(float)
    # XLA flushes subnormal numbers to zero.
    np.testing.assert_allclose(got, want, rtol=max(64 * float(info.eps), 1e-12), atol=float(info.tiny))
    np.testing.assert_array_equal(got[want == 0].view(np.int64), want[want == 0].view(np.int64))


@pytest.mark.parametrize(
    "expression",
    [
        *("x * (x > 0)", "(y > 0).T * x", "x * (y[0] > 0)", "x * (y > 0).astype('i1')"),
        *("x * -(-(y > 0).astype(x.dtype))", "x * (y > 0).astype('f2')", "(x > 0) / y[0, 3]"),
        *("x * xp.heaviside(y, 0)", "x * xp.where(y > 0, x.dtype.type(1), 0)"),
        *("x * 0", "x + 0", "0 - x", "x - x", "x / x", "x / 49 - 1", "x / y[:, :1]", "x // y[:, :1]"),
        *("xp.log(xp.exp(x))", "xp.log(xp.exp(x).astype('f8').astype(x.dtype))", "xp.exp(x) * xp.exp(y)"),
        *(
            "xp.log(xp.sqrt(x))",
            "xp.log(x ** abs(y))",
            "xp.exp(x) ** -1",
            "xp.sqrt(x * x)",
            "xp.sqrt(x) ** 2",
        ),
        *("x / y / y", "x / (y / x)", "x / xp.exp(y)", "xp.deg2rad(xp.rad2deg(x))"),
        *("x * x - y * y", "xp.sqrt(x**2 - y**2)", "x.astype('f2').astype(x.dtype)"),
    ],
)
def test_chains_of_functions(expression):
    assert_agrees(expression, *grid(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ooc.bfloat16, np.float64])
@pytest.mark.parametrize("expression", ["x * (y > 0)", "xp.sqrt(x * x) - abs(y)", "x * y - y * y"])
def test_other_types(expression, dtype):
    assert_agrees(expression, *grid(dtype))


@pytest.mark.parametrize(
    ("expression", "width"),
    [
        *((f"(x * (y > 0)).{name}(1)", width) for name in ("sum", "mean") for width in (1, 64)),
        *(("(x * y * xp.asarray([1, -1] * (x.shape[1] // 2))).sum(1)", width) for width in (2, 64)),
        ("xp.maximum(x, y).sum(1)", 64),
        ("xp.clip(x, -1, 1).mean(1)", 64),
        ("xp.log(xp.exp(x).sum(1))", 1),
        ("xp.average(x, 1, (y > 0) | (xp.arange(2) == 0))", 2),
        ("x @ (y[0] > 0)", 1),
        ("xp.vecdot(x, y > 0)", 64),
        ("xp.dot(x[1], y[1] > 0)", 3),
        ("xp.clip(x, -49, 49) - xp.clip(x, -49, 49).mean(1, keepdims=True)", 49),
        ("x.cumsum(1)", 2),
        ("xp.cumulative_sum(x, axis=1, include_initial=True)", 2),
        ("xp.median(x, 1)", 3),
    ],
)
def test_folds(expression, width):
    assert_agrees(expression, *grid(np.float64, width))


def test_a_complex_number_times_a_mask():
    z = np.array([complex(np.nan, 1), complex(np.inf, 2), -2 - 1j], np.complex64)
    with np.errstate(invalid="ignore"):
        want = z * (z.imag > 5)
    got = (ooc.asarray(z) * (ooc.asarray(z).imag > 5)).compute()
    np.testing.assert_array_equal(got.view(np.float32), want.view(np.float32))


def test_a_seal_keeps_the_sign_of_nan():
    x = np.float32([np.nan, -np.nan])
    np.testing.assert_array_equal(ooc.signbit(ooc.asarray(x) * 2), np.signbit(x * 2))


def test_under_jit_a_mask_gives_what_jax_gives():
    x, _ = grid(np.float32)
    np.testing.assert_array_equal(ooc.jit(lambda x: x * (x > 0))(x), jax.jit(lambda x: x * (x > 0))(x))


def test_a_users_function_is_not_merged_with_its_neighbours():
    x, _ = grid(np.float32)
    with np.errstate(all="ignore"):
        masked, overflowed = x * (x > 0), np.isinf(np.log(np.exp(x)))
    lazy = ooc.asarray(x)
    np.testing.assert_array_equal(lazy * ooc.jit(lambda x: (x > 0).astype(x.dtype))(lazy), masked)
    np.testing.assert_array_equal(lazy * ooc.map_tiles(lambda x: (x > 0).astype(x.dtype), lazy), masked)
    np.testing.assert_array_equal(ooc.isinf(ooc.map_tiles(jnp.log, ooc.exp(lazy))), overflowed)


def test_a_sealed_chain_needs_no_temporary(monkeypatch):
    kernels, compiled_phase = [], compiler.compiled_phase

    def watched(*arguments):
        kernels.append(compiled_phase(*arguments))
        return kernels[-1]

    monkeypatch.setattr(compiler, "compiled_phase", watched)
    x = ooc.asarray(np.ones((256, 256), np.float32))
    (ooc.log(ooc.exp(x * x) + 1) * (x > 0) - x / 3).compute(device="cpu")
    assert kernels and all(kernel.memory_analysis().temp_size_in_bytes < 256 for kernel in kernels)
