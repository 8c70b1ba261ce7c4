"""The element types that ooc computes with."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
# Those that a safetensors file can hold, but for e8m0, which has no zero to put in a tile's padding.
FLOAT8 = tuple(
    np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
)
# NumPy's own functions, its files and zarr-python know none of these.
BEYOND_NUMPY = (BFLOAT16, *FLOAT8)
SUPPORTED = (*map(np.dtype, _NAMES.split()), *BEYOND_NUMPY)
_CANONICAL = {dtype: dtype for dtype in SUPPORTED}


def checked_dtype(dtype: DTypeLike, owner: str) -> np.dtype:
    """`dtype` in native byte order; a TypeError that names `owner` if ooc cannot compute with it."""
    given = np.dtype(dtype)
    native = given if given.isnative else given.newbyteorder("=")
    if native in _CANONICAL:
        return _CANONICAL[native]
    kinds = {
        "O": "object",
        "U": "text",
        "S": "text",
        "T": "text",
        "V": "structured",
        "M": "date",
        "m": "time",
    }
    # NumPy gives the kind of a structure to other libraries' numbers too, such as int4.
    kind = f" ({kinds[given.kind]} data)" if given.kind in kinds and given.isbuiltin != 2 else ""
    raise TypeError(
        f"{owner} has dtype {given}{kind}, which ooc does not support. Convert it to bool, an integer, "
        "bfloat16, float16, float32, float64, complex64 or complex128."
    )


def is_inexact(dtype: np.dtype) -> bool:
    """Whether `dtype` is floating or complex; NumPy's own test misses bfloat16 and float8."""
    return dtype.kind in "fc" or dtype in BEYOND_NUMPY
