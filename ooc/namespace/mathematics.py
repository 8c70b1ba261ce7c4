"""Elementwise functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ooc.array import lifted, lifted_with_selections
from ooc.eager import data_dependent, masked
from ooc.eager.lazy_index import at_hand
from ooc.ops import elementwise
from ooc.ops.core import Operand, as_node
from ooc.ops.reductions import functions as reductions


def _ufunc(function: np.ufunc) -> Callable[..., Any]:
    def unary(x: Operand, /, *, dtype: Any = None, casting: str = "same_kind") -> Any:
        return masked.call(elementwise.ufunc, (function, x), {"dtype": dtype, "casting": casting})

    def binary(x1: Operand, x2: Operand, /, *, dtype: Any = None, casting: str = "same_kind") -> Any:
        return masked.call(elementwise.ufunc, (function, x1, x2), {"dtype": dtype, "casting": casting})

    chosen = unary if function.nin == 1 else binary
    chosen.__name__ = chosen.__qualname__ = function.__name__
    chosen.__doc__ = f"`numpy.{function.__name__}`, lazily."
    return lifted_with_selections(chosen)


@lifted_with_selections
def where(condition: Operand, x: Operand = None, y: Operand = None, /) -> Any:
    """`x` where `condition` holds and `y` elsewhere. With a condition alone, `nonzero(condition)`."""
    if (x is None) != (y is None):
        raise ValueError("either both or neither of x and y should be given")
    if x is None:
        return data_dependent.nonzero(masked.located(condition))
    return masked.call(elementwise.where, (condition, x, y), {})


@lifted
def allclose(
    a: Operand, b: Operand, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere, computed now."""
    return bool(at_hand(reductions.all(elementwise.isclose(a, b, rtol, atol, equal_nan))))


@lifted
def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    """Whether two arrays have the same shape and elements, computed now."""
    x, y = as_node(a1), as_node(a2)
    if x.shape != y.shape:
        return False
    same = elementwise.ufunc(np.equal, x, y)
    if equal_nan:
        same = elementwise.where(elementwise.ufunc(np.isnan, x), elementwise.ufunc(np.isnan, y), same)
    return bool(at_hand(reductions.all(same)))


angle = lifted(elementwise.angle)
astype = lifted(elementwise.astype)
clip = lifted(elementwise.clip)
imag = lifted(elementwise.imag)
isclose = lifted(elementwise.isclose)
isneginf = lifted(elementwise.isneginf)
isposinf = lifted(elementwise.isposinf)
nan_to_num = lifted(elementwise.nan_to_num)
real = lifted(elementwise.real)
round = lifted(elementwise.round)
select = lifted(elementwise.select)
sinc = lifted(elementwise.sinc)

absolute = abs = _ufunc(np.absolute)
add = _ufunc(np.add)
arccos = acos = _ufunc(np.arccos)
arccosh = acosh = _ufunc(np.arccosh)
arcsin = asin = _ufunc(np.arcsin)
arcsinh = asinh = _ufunc(np.arcsinh)
arctan = atan = _ufunc(np.arctan)
arctan2 = atan2 = _ufunc(np.arctan2)
arctanh = atanh = _ufunc(np.arctanh)
bitwise_and = _ufunc(np.bitwise_and)
bitwise_count = _ufunc(np.bitwise_count)
bitwise_or = _ufunc(np.bitwise_or)
bitwise_xor = _ufunc(np.bitwise_xor)
cbrt = _ufunc(np.cbrt)
ceil = _ufunc(np.ceil)
conjugate = conj = _ufunc(np.conjugate)
copysign = _ufunc(np.copysign)
cos = _ufunc(np.cos)
cosh = _ufunc(np.cosh)
deg2rad = _ufunc(np.deg2rad)
degrees = _ufunc(np.degrees)
divide = true_divide = _ufunc(np.divide)
divmod = _ufunc(np.divmod)
equal = _ufunc(np.equal)
exp = _ufunc(np.exp)
exp2 = _ufunc(np.exp2)
expm1 = _ufunc(np.expm1)
fabs = _ufunc(np.fabs)
float_power = _ufunc(np.float_power)
floor = _ufunc(np.floor)
floor_divide = _ufunc(np.floor_divide)
fmax = _ufunc(np.fmax)
fmin = _ufunc(np.fmin)
fmod = _ufunc(np.fmod)
frexp = _ufunc(np.frexp)
gcd = _ufunc(np.gcd)
greater = _ufunc(np.greater)
greater_equal = _ufunc(np.greater_equal)
heaviside = _ufunc(np.heaviside)
hypot = _ufunc(np.hypot)
invert = bitwise_invert = bitwise_not = _ufunc(np.invert)
isfinite = _ufunc(np.isfinite)
isinf = _ufunc(np.isinf)
isnan = _ufunc(np.isnan)
lcm = _ufunc(np.lcm)
ldexp = _ufunc(np.ldexp)
left_shift = bitwise_left_shift = _ufunc(np.left_shift)
less = _ufunc(np.less)
less_equal = _ufunc(np.less_equal)
log = _ufunc(np.log)
log10 = _ufunc(np.log10)
log1p = _ufunc(np.log1p)
log2 = _ufunc(np.log2)
logaddexp = _ufunc(np.logaddexp)
logaddexp2 = _ufunc(np.logaddexp2)
logical_and = _ufunc(np.logical_and)
logical_not = _ufunc(np.logical_not)
logical_or = _ufunc(np.logical_or)
logical_xor = _ufunc(np.logical_xor)
maximum = _ufunc(np.maximum)
minimum = _ufunc(np.minimum)
modf = _ufunc(np.modf)
multiply = _ufunc(np.multiply)
negative = _ufunc(np.negative)
nextafter = _ufunc(np.nextafter)
not_equal = _ufunc(np.not_equal)
positive = _ufunc(np.positive)
power = pow = _ufunc(np.power)
rad2deg = _ufunc(np.rad2deg)
radians = _ufunc(np.radians)
reciprocal = _ufunc(np.reciprocal)
remainder = mod = _ufunc(np.remainder)
right_shift = bitwise_right_shift = _ufunc(np.right_shift)
rint = _ufunc(np.rint)
sign = _ufunc(np.sign)
signbit = _ufunc(np.signbit)
sin = _ufunc(np.sin)
sinh = _ufunc(np.sinh)
spacing = _ufunc(np.spacing)
sqrt = _ufunc(np.sqrt)
square = _ufunc(np.square)
subtract = _ufunc(np.subtract)
tan = _ufunc(np.tan)
tanh = _ufunc(np.tanh)
trunc = _ufunc(np.trunc)
