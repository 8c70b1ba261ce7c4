"""Check the arguments of a solver, and give it its working type and its runner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

import ooc
from ooc.array import Array
from ooc.blocks.dtypes import is_inexact
from ooc.namespace.loops import ArrayRunner

# An ooc array or a NumPy array. Formulas that serve both run at once on NumPy's.
Block = Any


def runner_for(caller: str, options: Mapping[str, Any]) -> ArrayRunner:
    # Solvers leave their jobs at least a third of the budget.
    return ArrayRunner(caller, options, margin=3)


def working_type(*arrays: Array) -> np.dtype:
    """NumPy's choice, and float32 for the half types that it refuses."""
    types = [x.dtype if is_inexact(x.dtype) else np.dtype(np.float64) for x in arrays]
    return np.result_type(*(np.float32 if dtype.itemsize <= 2 else dtype for dtype in types))


def double(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.float64)


def epsilon(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps)


def matrix(a: Any, caller: str, *, square: bool = False) -> Array:
    a = ooc.asarray(a)
    if a.ndim > 2:
        raise LinAlgError(
            f"{caller} takes one matrix, but a has shape {a.shape}. For a stack of matrices, pass the "
            "function of jax.numpy.linalg to ooc.map_tiles with whole_axes=(-2, -1)."
        )
    if a.ndim < 2 or (square and a.shape[0] != a.shape[1]):
        raise LinAlgError(f"{caller} needs a {'square ' * square}matrix, but a has shape {a.shape}.")
    return a.astype(working_type(a))


def system(a: Any, b: Any, caller: str, *, square: bool = True) -> tuple[Array, Array, tuple[int, ...]]:
    """`a`, and `b` as a matrix, in one type, and the shape of the solution."""
    a, b = matrix(a, caller, square=square), ooc.asarray(b)
    if b.ndim not in (1, 2) or b.shape[0] != a.shape[0]:
        raise LinAlgError(
            f"{caller} needs b to be a vector or matrix of {a.shape[0]} rows, as a has shape {a.shape}, "
            f"but b has shape {b.shape}."
        )
    dtype = working_type(a, b)
    return a.astype(dtype), (b if b.ndim == 2 else b[:, None]).astype(dtype), (a.shape[1], *b.shape[1:])


def adjoint(x: Block) -> Block:
    return x.T.conj() if x.dtype.kind == "c" else x.T


def not_finite(caller: str, operands: str = "a") -> LinAlgError:
    return LinAlgError(
        f"{caller} met NaN or infinity: {operands} holds one, or a value overflowed. "
        "Replace them, for example with ooc.nan_to_num, or change the scale."
    )
