"""Data types, constants, and the Array API's ways to ask about them."""

import builtins
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ooc.array import API_VERSIONS, Array
from ooc.blocks.dtypes import BEYOND_NUMPY, SUPPORTED
from ooc.ops.core import check_device

__array_api_version__ = API_VERSIONS[-1]

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

bool = np.bool
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64
bfloat16, float16, float32, float64 = ml_dtypes.bfloat16, np.float16, np.float32, np.float64
complex64, complex128 = np.complex64, np.complex128


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    resolution: float
    dtype: np.dtype


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Array | np.ndarray) else x


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point type, or of an array's, as Python numbers."""
    info = ml_dtypes.finfo(_dtype_of(type))
    limits = info.eps, info.max, info.min, info.smallest_normal, info.tiny, info.resolution
    eps, largest, least, normal, tiny, resolution = map(float, limits)
    return FloatInfo(info.bits, eps, largest, least, normal, tiny, resolution, info.dtype)


def iinfo(type: Any, /) -> np.iinfo:
    """The limits of an integer type, or of an array's."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether `dtype` is of a kind such as "real floating", is a given type, or either of a tuple of them."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return np.dtype(dtype) == kind
    return np.isdtype(np.float32 if np.dtype(dtype) in BEYOND_NUMPY else np.dtype(dtype), kind)


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The type that NumPy's promotion gives for these arrays, types and scalars."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> builtins.bool:
    """Whether the rule `casting` allows converting `from_`, a type or an array, to the type `to`."""
    return np.can_cast(_dtype_of(from_), to, casting)


class NamespaceInfo:
    """What the Array API lets a program ask of a library."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        return ("cpu",)

    def default_dtypes(self, *, device: Any = None) -> dict[str, np.dtype]:
        check_device(device)
        kinds = {
            "real floating": float64,
            "complex floating": complex128,
            "integral": int64,
            "indexing": int64,
        }
        return {kind: np.dtype(dtype) for kind, dtype in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, np.dtype]:
        """The types that the standard names, which leaves out floats of 16 bits and fewer."""
        check_device(device)
        standard = [dtype for dtype in SUPPORTED if dtype not in (float16, *BEYOND_NUMPY)]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The Array API's inspection functions."""
    return NamespaceInfo()
