"""Multiply large float tiles in NumPy's own BLAS, from inside a compiled kernel.

It is faster than XLA's CPU product on most shapes, and adds to the total in place.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import threadpoolctl
from jax.experimental.buffer_callback import buffer_callback

from ooc.ops.products import processor

_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112
# The spellings in NumPy's wheels and in other builds, with the integer that each takes.
_SPELLINGS = (("scipy_{}64_", ctypes.c_int64), ("{}64_", ctypes.c_int64), ("{}", ctypes.c_int32))
_AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")
_KERNELS_FOR = {"avx512f": _AVX512_KERNELS, "avx2": ("Haswell", "Zen", *_AVX512_KERNELS)}
_MOST_THREADS = 64
# A library's symbols include those of the libraries that it was linked against.
_LIBRARY = ctypes.CDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]

# OpenBLAS ends its threads at a fork, and hangs if they are at work.
_multiplying = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_multiplying.acquire, after_in_parent=_multiplying.release, after_in_child=_multiplying.release
    )


def _float_mode() -> Any:
    """This thread's `fenv_t`, or None where it cannot be read."""
    mode = (ctypes.c_uint64 * 16)()
    return mode if hasattr(_LIBRARY, "fegetenv") and _LIBRARY.fegetenv(mode) == 0 else None


_USUAL_FLOAT_MODE = _float_mode()


@contextmanager
def _usual_float_mode() -> Iterator[None]:
    """XLA flushes subnormals. Threads that BLAS starts here would inherit that, and later serve NumPy."""
    before = _float_mode()
    _LIBRARY.fesetenv(_USUAL_FLOAT_MODE)
    try:
        yield
    finally:
        _LIBRARY.fesetenv(before)


@functools.cache
def _gemm(dtype: np.dtype) -> Callable[..., None] | None:
    name, number = (
        ("cblas_sgemm", ctypes.c_float) if dtype == np.float32 else ("cblas_dgemm", ctypes.c_double)
    )
    for spelling, integer in _SPELLINGS:
        if function := getattr(_LIBRARY, spelling.format(name), None):
            matrix = ctypes.c_void_p, integer
            function.argtypes = [
                *[ctypes.c_int] * 3,
                *[integer] * 3,
                number,
                *matrix,
                *matrix,
                number,
                *matrix,
            ]
            function.restype = None
            return function
    return None


@functools.cache
def _runs_at_full_speed() -> bool:
    """Whether BLAS has not been held to a few of the cores, or to an older processor's instructions."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    kernels = next((names for flag, names in _KERNELS_FOR.items() if flag in processor.flags()), None)
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    return bool(libraries) and all(
        2 * library["num_threads"] > min(cores, _MOST_THREADS)
        and (kernels is None or library["internal_api"] != "openblas" or library["architecture"] in kernels)
        for library in libraries
    )


def is_usable(dtype: np.dtype) -> bool:
    floats = dtype in (np.float32, np.float64) and _USUAL_FLOAT_MODE is not None
    return floats and _runs_at_full_speed() and _gemm(dtype) is not None


def add_product(
    total: jax.Array,
    a: jax.Array,
    b: jax.Array,
    extents: tuple[int, ...],
    used: jax.Array,
    transposed: tuple[bool, bool],
) -> jax.Array:
    """`total + a @ b`, where `extents` are the number of matrices and their rows, columns and terms.

    `used` says how many of the rows, columns and terms take part.

    Only the order of each array's elements counts, and not its shape: XLA would copy a reshaped total.
    """
    gemm = _gemm(total.dtype)
    assert gemm and a.dtype == b.dtype == total.dtype
    count, rows, columns, terms = extents
    layouts = [_TRANSPOSED if flag else _AS_STORED for flag in transposed]
    a_stride, b_stride = rows if transposed[0] else terms, terms if transposed[1] else columns

    def add(_context: Any, result: Any, _total: Any, used: Any, *operands: Any) -> None:
        sides = np.asarray(used).tolist()
        for matrices in zip(*(np.asarray(x).reshape(count, -1) for x in (result, *operands)), strict=True):
            c, x, y = (matrix.ctypes.data for matrix in matrices)
            with _multiplying, _usual_float_mode():
                gemm(_ROW_MAJOR, *layouts, *sides, 1, x, a_stride, y, b_stride, 1, c, columns)

    like = jax.ShapeDtypeStruct(total.shape, total.dtype)
    return buffer_callback(add, like, input_output_aliases={0: 0})(total, used, a, b)
