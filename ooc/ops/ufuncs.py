"""The kernel that gives each NumPy ufunc's values, with formulas where JAX's function differs."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ooc.blocks.dtypes import is_inexact
from ooc.kernel import Elementwise
from ooc.ops.sealing import divide, nearest_quotient, sealed, sealed_at

COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _comparison(name: str) -> Callable[[Array, Array], Array]:
    compare = COMPARISONS[name]

    def formula(x: Array, y: Array) -> Array:
        if x.dtype != y.dtype:
            # One is int64 and one uint64, whose common type, float64, would round.
            negative = (x if x.dtype.kind == "i" else y) < 0
            if_negative = compare(-1, 0) if x.dtype.kind == "i" else compare(0, -1)
            return jnp.where(negative, if_negative, compare(x.astype(np.uint64), y.astype(np.uint64)))
        if x.dtype.kind == "c" and "equal" not in (name, name[4:]):
            ordered = jnp.where(x.real == y.real, compare(x.imag, y.imag), compare(x.real, y.real))
            return ordered & ~jnp.isnan(x) & ~jnp.isnan(y)
        return compare(x, y)

    return formula


def _extreme(name: str, nan_wins: bool) -> Callable[[Array, Array], Array]:
    wins, plain = _comparison(name), jnp.maximum if name == "greater_equal" else jnp.minimum

    def formula(x: Array, y: Array) -> Array:
        if not is_inexact(x.dtype) or (nan_wins and x.dtype.kind != "c"):
            # The seal keeps it from the CPU's library for sums, where some releases drop NaN.
            return sealed(plain(x, y))
        return jnp.where(wins(x, y) | jnp.isnan(x if nan_wins else y), x, y)

    return formula


def _hyperbolic(function: Callable[[Array], Array], odd: bool) -> Callable[[Array], Array]:
    """Older XLA computes `exp(x - log(2))`, which loses digits as `x` grows."""

    def formula(x: Array) -> Array:
        if x.dtype.kind == "c":
            return function(x)
        grown = jnp.exp(abs(x))
        large = jnp.copysign(grown / 2, x) if odd else grown / 2
        return jnp.where((grown > 2.0**27) & jnp.isfinite(grown), large, function(x))

    return formula


def _divmod(x: Array, y: Array) -> tuple[Array, Array]:
    if not is_inexact(x.dtype):
        return jnp.where(y == 0, 0, x // y), x % y
    rest = lax.rem(x, y)
    wrong_side = (rest != 0) & ((y < 0) != (rest < 0))
    quotient = jnp.round(divide(x - rest, y)) - wrong_side.astype(x.dtype)
    ratio = divide(x, y)
    quotient = jnp.where(quotient == 0, jnp.copysign(quotient, ratio), quotient)
    rest = jnp.where(wrong_side, rest + y, jnp.where(rest == 0, jnp.copysign(rest, y), rest))
    return jnp.where(y == 0, ratio, quotient), rest


def _power_of_two(exponent: Array, dtype: np.dtype) -> Array:
    """For integer exponents within the range of normal numbers."""
    info = np.finfo(dtype)
    return lax.bitcast_convert_type(
        (exponent.astype(f"int{info.bits}") + info.maxexp - 1) << info.nmant, dtype
    )


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return jnp.where(y == 0, 1, jnp.where((x == 0) & (y.real > 0), 0, jnp.where(jnp.isnan(y), y, x**y)))
    if is_inexact(x.dtype):
        # A GPU's `pow` is not exact even for integer powers of two.
        exact = (x == 2) & (y == jnp.rint(y)) & (abs(y) < np.finfo(x.dtype).maxexp - 1)
        return jnp.where(exact, _power_of_two(y, x.dtype), lax.pow(x, y))

    # JAX's integer power looks at six bits of the exponent only.
    def square_and_multiply(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, base, bits = state
        return jnp.where(bits & 1, result * base, result), base * base, bits >> 1

    start = jnp.ones_like(x), x, jnp.where(y < 0, y & 1, y)
    result = lax.while_loop(lambda state: jnp.any(state[2] > 0), square_and_multiply, start)[0]
    return jnp.where((y < 0) & (abs(x) != 1), 0, result)


def _reciprocal(x: Array) -> Array:
    return nearest_quotient(jnp.ones_like(x), x) if is_inexact(x.dtype) else jnp.where(abs(x) == 1, x, 0)


def _sign(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.sign(x))


def _exp2(x: Array) -> Array:
    """Exact at integers, where `exp(x * log(2))` is not."""
    return jnp.full_like(x, 2) ** x if x.dtype.kind == "c" else _power(jnp.full_like(x, 2), x)


def _logaddexp2(x: Array, y: Array) -> Array:
    return jnp.where(x == y, x + 1, jnp.maximum(x, y) + jnp.log1p(_exp2(-abs(x - y))) / math.log(2))


def _log2(x: Array) -> Array:
    """Exact at powers of two, where `log(x) / log(2)` is not."""
    rough = jnp.log2(x)
    if x.dtype.kind == "c":
        return rough
    fraction_bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") % 2 ** np.finfo(x.dtype).nmant
    return jnp.where(fraction_bits == 0, jnp.round(rough), rough)


def _log10(x: Array) -> Array:
    """Exact at powers of ten."""
    rough = jnp.log10(x)
    if x.dtype.kind == "c":
        return rough
    nearest = jnp.clip(jnp.round(rough), -30, 30)
    powers = jnp.asarray([float(f"1e{k}") for k in range(-30, 31)], x.dtype)
    return jnp.where(powers.at[nearest.astype(np.int32) + 30].get(mode="clip") == x, nearest, rough)


def _magnitude(x: Array) -> Array:
    """`abs`, right for the most negative integer too."""
    return abs(x).astype(f"uint{8 * x.dtype.itemsize}")


def _gcd(x: Array, y: Array) -> Array:
    return jnp.gcd(_magnitude(x), _magnitude(y))


def _lcm(x: Array, y: Array) -> Array:
    return _magnitude(x) // jnp.maximum(_gcd(x, y), 1) * _magnitude(y)


def _modf(x: Array) -> tuple[Array, Array]:
    integral = jnp.trunc(x)
    return jnp.copysign(jnp.where(jnp.isinf(x), 0, x - integral), x), integral


def _ldexp(x: Array, exponent: Array) -> Array:
    # In three exact factors, because one power of two may overflow where the result does not.
    info = np.finfo(x.dtype)
    limit = info.maxexp - 2
    exponent = jnp.clip(exponent, -3 * limit, 3 * limit).astype(f"int{info.bits}")
    for _ in range(3):
        part = jnp.clip(exponent, -limit, limit)
        x = x * _power_of_two(part, x.dtype)
        exponent -= part
    return x


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def formula(x: Array) -> Array:
        if x.dtype.kind == "c":
            return lax.complex(function(x.real), function(x.imag))
        return function(x) if is_inexact(x.dtype) else x

    return formula


_AS_IN_JAX = """
    absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_count bitwise_or
    bitwise_xor cbrt conjugate copysign cos exp expm1 fabs fmod frexp hypot invert isfinite isinf
    isnan left_shift log log1p logaddexp logical_and logical_not logical_or logical_xor multiply
    negative nextafter positive right_shift signbit sin sqrt square subtract tan tanh
    real imag where
"""

FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_JAX.split()},
    **{name: _comparison(name) for name in COMPARISONS},
    **{name: _rounding(getattr(jnp, name)) for name in ("ceil", "floor", "rint", "trunc")},
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "complex": lax.complex,
    "cosh": _hyperbolic(jnp.cosh, odd=False),
    "divide": divide,
    "divmod": _divmod,
    "exp2": _exp2,
    "float_power": _power,
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "fmax": _extreme("greater_equal", nan_wins=False),
    "fmin": _extreme("less_equal", nan_wins=False),
    "gcd": _gcd,
    "heaviside": lambda x, at_zero: jnp.where(x == 0, at_zero, jnp.where(jnp.isnan(x), x, x > 0)),
    "lcm": _lcm,
    "ldexp": _ldexp,
    "log10": _log10,
    "log2": _log2,
    "logaddexp2": _logaddexp2,
    "maximum": _extreme("greater_equal", nan_wins=True),
    "minimum": _extreme("less_equal", nan_wins=True),
    "modf": _modf,
    "power": _power,
    "reciprocal": _reciprocal,
    "remainder": lambda x, y: _divmod(x, y)[1],
    "sign": _sign,
    "sinh": _hyperbolic(jnp.sinh, odd=True),
    "spacing": lambda x: jnp.where(jnp.isinf(x), np.nan, jnp.spacing(x)),
}


_CIRCULAR = ("cos", "sin", "tan")
_TRANSCENDENTAL = (
    *_CIRCULAR,
    *("arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cosh", "sinh", "tanh"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "sqrt"),
)


def _with_complex_limits(name: str, z: Array, result: Array) -> Array:
    """`result` with C99's values at infinities and NaN, where XLA often gives NaN in both parts.

    These depend only on the sign of each part and on whether it is zero, finite, infinite or NaN.
    """
    kinds = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        table = getattr(np, name)(np.array([complex(x, y) for x in kinds for y in kinds], z.dtype))

    def kind(x: Array) -> Array:
        return jnp.where(jnp.isnan(x), 6, 2 * (x != 0) + 2 * jnp.isinf(x) + jnp.signbit(x))

    limit = jnp.asarray(table).at[len(kinds) * kind(z.real) + kind(z.imag)].get(mode="clip")
    growth, phase = (z.imag, z.real) if name in _CIRCULAR else (z.real, z.imag)
    return jnp.where(jnp.isnan(growth) | ~jnp.isfinite(phase), limit, result)


def _widened(x: Array) -> Array:
    """NumPy computes with narrower floats in single precision."""
    return x.astype(np.float32) if is_inexact(x.dtype) and x.dtype.itemsize <= 2 else x


@dataclass(frozen=True)
class Ufunc(Elementwise):
    """One result of a function in `FORMULAS`, on operands that have the types of NumPy's loop."""

    function: str
    dtype: np.dtype
    # Which result, for the functions with two.
    output: int = 0
    # The operands that go through `sealed`.
    seals: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.function

    def __call__(self, *operands: jax.Array) -> jax.Array:
        operands = tuple(sealed_at(operands, self.seals))
        if self.function not in ("nextafter", "spacing", "where"):
            operands = tuple(map(_widened, operands))
        result = FORMULAS[self.function](*operands)
        if self.dtype.kind == "c" and self.function in _TRANSCENDENTAL:
            result = _with_complex_limits(self.function, operands[0], result)
        return (result[self.output] if isinstance(result, tuple) else result).astype(self.dtype)


@dataclass(frozen=True)
class Power(Elementwise):
    """A fixed integer power, by multiplication."""

    exponent: int
    seals: tuple[int, ...] = ()

    def __call__(self, *operands: jax.Array) -> jax.Array:
        (x,) = sealed_at(operands, self.seals)
        wide = _widened(x)
        power = _reciprocal(wide) if self.exponent == -1 else lax.integer_pow(wide, self.exponent)
        return power.astype(x.dtype)
