"""Elementwise functions give NumPy's types, errors and values."""

import itertools
import operator

import jax
import numpy as np
import pytest

import ooc
from ooc.ops.ufuncs import FORMULAS
from tests.support.numpy_oracle import assert_computes_to, assert_same, outcome

UFUNCS = sorted(
    {getattr(np, name) for name in FORMULAS if isinstance(getattr(np, name, 0), np.ufunc)}, key=str
)
TYPES = [np.dtype(code) for code in "?bBiLefF"]


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 64, 100, info.max - 1, info.max, -1, -2, -7, info.min, info.min + 1]
        return np.array([value for value in values if value >= info.min], dtype)
    if dtype.kind == "c":
        return np.array([0, 1, -1.5, 2j, 0.5 - 0.25j, -3 + 1j, 0.5 + 2j, complex(np.nan, np.nan)], dtype)
    return np.array([0, -0.0, 1, -1, 0.1, 0.5, -2.5, 3, 7.5, 8, 1000, -50, np.inf, -np.inf, np.nan], dtype)


def test_every_ufunc_has_numpys_result_type_or_error():
    arrays = [np.ones(1, dtype) for dtype in TYPES]
    for function in UFUNCS:
        for operands in itertools.product([*arrays, True, 2, 300, -1, 2.5, 1j], repeat=function.nin):
            if not any(isinstance(x, np.ndarray) for x in operands):
                continue
            want = outcome(function, *operands)
            got = outcome(function, *(ooc.asarray(x) if isinstance(x, np.ndarray) else x for x in operands))
            if isinstance(want, type):
                assert got is want, (function, operands)
            else:
                pairs = zip(got, want, strict=True) if function.nout == 2 else [(got, want)]
                assert all(a.dtype == b.dtype for a, b in pairs), (function, operands)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32", "float64", "complex128"])
def test_every_ufunc_has_numpys_values(dtype):
    values = awkward(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    cases = []
    for function in UFUNCS:
        second = y
        if function is np.ldexp:
            second = np.resize(np.array([0, 3, -4, 200, -5000, 5000], np.int32), y.shape)
        elif function is np.power and x.dtype.kind == "i":
            second = np.maximum(y, 0)
        operands = (x, second)[: function.nin]
        want = outcome(function, *operands)
        # Integers are only cast on the way into the other loops.
        if isinstance(want, type) or (x.dtype.kind in "biu" and function is not np.divide and _inexact(want)):
            continue
        got = getattr(ooc, function.__name__)(*map(ooc.asarray, operands))
        cases += [
            (function, *pair)
            for pair in (zip(got, want, strict=True) if function.nout == 2 else [(got, want)])
        ]
    results = ooc.compute(*(lazy for _, lazy, _ in cases))
    for (function, _, want), got in zip(cases, results, strict=True):
        if function is np.reciprocal and x.dtype.kind in "biu":
            got, want = got[x != 0], want[x != 0]  # NumPy's own answer depends on the processor.
        if want.dtype.kind == "c":
            got, want = (np.where(np.isfinite(z), z, np.nan) for z in (got, want))
            eps = np.finfo(want.dtype).eps
            np.testing.assert_allclose(got, want, rtol=50 * eps, atol=eps, err_msg=str(function))
            continue
        assert_same(got, want, 8 * np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0, function)
        # Which of two equal zeros these return varies with NumPy's release and the processor.
        either_zero = function in (np.fmax, np.fmin, np.maximum, np.minimum, np.nextafter)
        if want.dtype.kind == "f" and not either_zero:
            assert_same(np.signbit(got[want == 0]), np.signbit(want[want == 0]), label=function)


@pytest.mark.parametrize("function", [np.exp, np.log, np.sqrt, np.sinh, np.arctanh])
def test_complex_functions_at_infinity(function):
    z = np.array(
        [complex(x, y) for x in (0, -2.5, np.inf, -np.inf, np.nan) for y in (np.inf, -np.inf, np.nan)]
    )
    assert_same(function(ooc.asarray(z)).compute().view(float), outcome(function, z).view(float), 1e-15)


def _inexact(result):
    return (result[0] if isinstance(result, tuple) else result).dtype.kind in "fc"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_that_must_be_exact_are(dtype):
    x = np.arange(1, 2001, dtype=dtype)
    lazy = ooc.asarray(x)
    for divisor in (3, 10, 49):
        assert_computes_to(lazy / divisor, x / divisor, memory="1MB")
    table = x.reshape(40, 50)
    assert_computes_to(ooc.asarray(table) / table[0], table / table[0], memory="1MB")
    assert_computes_to(lazy / lazy[::-1] / 7, x / x[::-1] / 7, memory="1MB")
    huge = np.finfo(dtype).max
    assert_computes_to(ooc.asarray([huge]) / huge / 2, np.array([0.5], dtype))
    exponents = np.arange(-20, 31).astype(dtype)
    assert_computes_to(ooc.log2(np.exp2(exponents)), exponents)
    assert_computes_to(ooc.exp2(exponents), np.exp2(exponents))
    assert_computes_to(ooc.log10(np.array([float(f"1e{k:.0f}") for k in exponents], dtype)), exponents)


@pytest.mark.parametrize("narrow", [np.float16, ooc.bfloat16, np.float32])
def test_a_cast_to_a_narrow_type_rounds(narrow):
    x = np.random.default_rng(0).normal(size=50).astype(np.float32 if narrow != np.float32 else float)
    assert_computes_to(ooc.asarray(x).astype(narrow).astype(x.dtype), x.astype(narrow).astype(x.dtype))


def test_integers_compare_exactly():
    small, signed, unsigned = (
        np.int8([100, -100]),
        np.array([-1, 2**63 - 1, 5]),
        np.uint64([2**64 - 1, 2**63, 5]),
    )
    for compare in (operator.lt, operator.ge, operator.eq):
        for number in (300, -300, 2**70):
            assert_computes_to(compare(ooc.asarray(small), number), compare(small, number))
            assert_computes_to(ooc.less(number, ooc.asarray(small)), np.less(number, small))
        assert_computes_to(compare(ooc.asarray(signed), unsigned), compare(signed, unsigned))
        assert_computes_to(compare(ooc.asarray(unsigned), signed), compare(unsigned, signed))


def test_wide_types_stay_wide_without_changing_jax():
    before = jax.config.jax_enable_x64
    x = np.array([2**40 + 3, 5, -(2**35)])
    assert_computes_to(ooc.asarray(x) + 1, x + 1)
    assert_computes_to(
        ooc.asarray(x.astype(np.int32)) + np.float32(0.1), x.astype(np.int32) + np.float32(0.1)
    )
    assert jax.config.jax_enable_x64 == before


FUNCTIONS = {
    "where": lambda xp, x: xp.where(x > 1, x, 2),
    "clip": lambda xp, x: (xp.clip(x, -1, 1000), x.clip(max=2.5)),
    "round": lambda xp, x: (xp.round(x, 1), x.round(-1)),
    "parts": lambda xp, x: (x.real, x.imag, xp.angle(x, deg=True)),
    "nan_to_num": lambda xp, x: xp.nan_to_num(x, nan=3),
    "infinities": lambda xp, x: xp.isposinf(x) ^ ~xp.isneginf(x),
    "isclose": lambda xp, x: xp.isclose(x, x * 1.01, rtol=0.001, atol=0.02, equal_nan=True),
    "sinc": lambda xp, x: xp.sinc(x / 256),
    "select": lambda xp, x: xp.select([x > 2, x > 0], [x, -x], 9),
    "powers": lambda xp, x: (x**2, x**3, x**0.5, x**0, 1.5**x),
    "operators": lambda xp, x: (*divmod(x, 3), 1 - abs(-x) % 2 + 7 // +x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_other_functions(name, dtype):
    x = awkward(dtype)
    assert_computes_to(FUNCTIONS[name](ooc, ooc.asarray(x)), outcome(FUNCTIONS[name], np, x), 1e-14)
    assert_computes_to(FUNCTIONS[name](ooc, ooc.asarray(x[:0])), outcome(FUNCTIONS[name], np, x[:0]))


def test_broadcasting_across_layouts_and_tiles(stored):
    rng = np.random.default_rng(1)
    a, b, c = rng.normal(size=(5, 1, 13)), rng.integers(-9, 9, (11, 1), np.int8), np.float32(2.5)
    lazy = ooc.tanh(stored(a, "zstd") * stored(b, "fortran") + stored(c, "npy"))
    assert_computes_to(lazy, np.tanh(a * b + c), 1e-12, memory="12kB")
    assert_computes_to(-stored(c, "whole"), -c)


def test_errors():
    x = ooc.asarray(np.int8([1, 2, 3]))
    with pytest.raises(ValueError, match=r"broadcast together with shapes \(3,\) \(2,\)"):
        x + np.ones(2)
    with pytest.raises(OverflowError, match="300"):
        x + 300
    with pytest.raises(ValueError, match="negative integer powers"):
        x ** np.array([1, -1, 2])
    with pytest.raises(TypeError, match="text"):
        x.astype("U3")
    with pytest.raises(TypeError, match="safe"):
        x.astype(bool, casting="safe")


def test_allclose_and_array_equal():
    x = ooc.asarray([1.0, np.nan])
    assert np.array_equal(x, x, equal_nan=True) is True
    assert not np.array_equal(x, x) and not np.array_equal(x, x[:1])
    assert np.allclose(x, x + 1e-9, equal_nan=True) is True
    assert not np.allclose(x, x + 1, equal_nan=True)


@pytest.mark.parametrize("exponent", [2, 3, 2.0, np.int64(2)], ids=repr)
def test_powers_of_booleans_have_the_type_of_numpys_operator(exponent):
    mask = np.array([True, False])
    assert_computes_to(ooc.asarray(mask) ** exponent, mask**exponent)
