"""Covariance and correlation, written as `z @ z.T` so that only one triangle is computed."""

from __future__ import annotations

import numpy as np

from ooc import graph
from ooc.graph import Node
from ooc.ops import elementwise
from ooc.ops.core import Operand, as_node, cast
from ooc.ops.elementwise import ufunc
from ooc.ops.movement import shapes
from ooc.ops.products.functions import conjugated, matmul
from ooc.ops.reductions import functions as reductions
from ooc.ops.reductions.functions import Type


def _variables(m: Operand, y: Operand, rowvar: bool, dtype: Type) -> Node:
    """A matrix with one variable to a row."""
    given = [as_node(x) for x in (m, y) if x is not None]
    dtype = np.result_type(*(x.dtype for x in given), np.float64) if dtype is None else dtype
    parts = []
    for name, x in zip("my", given, strict=False):
        if x.ndim > 2:
            raise ValueError(f"{name} has more than 2 dimensions")
        rows = shapes.with_rank(x, 2)
        turned = not rowvar and (x.ndim == 2 if name == "m" else rows.shape[0] != 1)
        parts.append(shapes.transpose(rows) if turned else rows)
    return cast(shapes.concat(parts, axis=0) if len(parts) > 1 else parts[0], dtype)


def _weights(name: str, given: Operand, observations: int) -> Node:
    weights = as_node(given)
    if weights.shape != (observations,):
        raise RuntimeError(f"{name} has shape {weights.shape}, but there are {observations} observations.")
    if isinstance(given, list | tuple | np.ndarray):
        if name == "fweights" and np.any(np.round(given) != given):
            raise TypeError("fweights must be integer")
        if np.any(np.less(given, 0)):
            raise ValueError(f"{name} cannot be negative")
    return cast(weights, np.float64)


def _gram(z: Node) -> Node:
    return matmul(z, conjugated(shapes.transpose(z)))


def cov(
    m: Operand,
    y: Operand = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Operand = None,
    aweights: Operand = None,
    *,
    dtype: Type = None,
) -> Node:
    """The covariance matrix of the rows, or of the columns unless `rowvar`."""
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    x, ddof = _variables(m, y, rowvar, dtype), int(not bias) if ddof is None else int(ddof)
    observations = x.shape[1]
    if fweights is None and aweights is None:
        z = ufunc(np.subtract, x, reductions.mean(x, 1, keepdims=True))
        return shapes.squeeze(ufunc(np.divide, _gram(z), float(max(observations - ddof, 0))))
    ones = graph.broadcast(graph.constant(1.0), (observations,))
    frequency = ones if fweights is None else _weights("fweights", fweights, observations)
    reliability = ones if aweights is None else _weights("aweights", aweights, observations)
    weights = ufunc(np.multiply, frequency, reliability)
    mass = reductions.sum(weights)
    lost = ufunc(np.divide, reductions.sum(ufunc(np.multiply, weights, reliability)), mass)
    freedom = ufunc(np.maximum, ufunc(np.subtract, mass, ufunc(np.multiply, lost, ddof)), 0)
    centre = ufunc(np.divide, reductions.sum(ufunc(np.multiply, x, weights), 1, keepdims=True), mass)
    z = ufunc(
        np.multiply, ufunc(np.subtract, x, cast(centre, x.dtype)), cast(ufunc(np.sqrt, weights), x.dtype)
    )
    return shapes.squeeze(ufunc(np.divide, _gram(z), cast(freedom, x.dtype)))


def corrcoef(x: Operand, y: Operand = None, rowvar: bool = True, *, dtype: Type = None) -> Node:
    """The matrix of Pearson's correlations between the rows, or between the columns unless `rowvar`."""
    x = _variables(x, y, rowvar, dtype)
    # Scaling first spares a second pass over the result to fetch its diagonal.
    z = ufunc(
        np.divide,
        ufunc(np.subtract, x, reductions.mean(x, 1, keepdims=True)),
        reductions.std(x, 1, keepdims=True),
    )
    result = shapes.squeeze(ufunc(np.divide, _gram(z), float(x.shape[1])))
    return result if x.dtype.kind == "c" else elementwise.clip(result, -1, 1)
