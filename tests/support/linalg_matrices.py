"""Matrices with a chosen spectrum, and the measures that solvers are judged by."""

import numpy as np


def normal(shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def orthonormal(rows, columns, dtype, seed):
    return np.linalg.qr(normal((rows, columns), np.result_type(dtype, np.float64), seed))[0]


def with_singular_values(shape, values, dtype=np.float64):
    u, v = (orthonormal(side, len(values), dtype, seed) for seed, side in enumerate(shape, 1))
    return ((u * values) @ v.conj().T).astype(dtype)


def with_eigenvalues(values, dtype=np.float64):
    v = orthonormal(len(values), len(values), dtype, 1)
    a = (v * values) @ v.conj().T
    return ((a + a.conj().T) / 2).astype(dtype)


def graded(count, condition):
    return np.geomspace(1, 1 / condition, count)


def roundings(actual, expected, scale=None):
    """The largest difference, in rounding errors of `actual`'s type at `scale`, or the largest expected."""
    scale = abs(expected).max() if scale is None else scale
    return abs(actual - expected).max() / (np.finfo(actual.dtype).eps * scale)


def is_orthonormal(q):
    return roundings(q.conj().T @ q, np.eye(q.shape[1])) < 50


def backward_error(a, x, b):
    return roundings(a @ x, b, (abs(a) @ abs(x)).max())
