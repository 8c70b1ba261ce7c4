"""Extend an orthonormal basis by a block of columns, using matrix products alone.

The block is projected off the basis and multiplied by the inverse root of its Gram matrix, until it
is orthonormal. Twice is enough unless it is ill-conditioned; each further round resolves another
factor of 1/sqrt(eps). Directions that it lacks altogether are filled from noise of rounding size.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

import ooc
from ooc.linalg.operands import Block, adjoint, double, epsilon, not_finite
from ooc.namespace.loops import ArrayRunner

_MOST_ROUNDS = 16
# How many double-precision squares of the block's width `extend` has on the host at once.
SQUARES = 8


class Space:
    """Where tall blocks live: on the host as NumPy arrays, or persisted as ooc arrays."""

    def __init__(
        self, runner: ArrayRunner, length: int, dtype: np.dtype, *, on_host: bool, seed: int = 0
    ) -> None:
        self.runner, self.length, self.dtype, self.on_host = runner, length, dtype, on_host
        self._random = (np.random if on_host else ooc.random).default_rng(seed)

    def keep(self, x: Block) -> Block:
        return self.runner.compute(x) if self.on_host else self.runner.persist(x)

    def join(self, *blocks: Block) -> Block:
        return np.concatenate(blocks, axis=1) if self.on_host else ooc.concatenate(blocks, axis=1)

    def noise(self, columns: int) -> Block:
        """Random columns of about unit length."""
        values = self._random.random((self.length, columns), dtype=np.float32)
        return ((values - 0.5) * math.sqrt(12 / self.length)).astype(self.dtype)

    def times(self, x: Block, small: np.ndarray) -> Block:
        return x @ np.ascontiguousarray(small, self.dtype)

    def inner(self, x: Block, y: Block) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.runner.compute(adjoint(x) @ y).astype(double(self.dtype), copy=False)


class Extension(NamedTuple):
    """`block = basis @ along + q @ r`. `q` is not kept yet; `r` is upper triangular with a diagonal >= 0."""

    q: Block
    along: Block
    r: np.ndarray


def extend(space: Space, basis: Block | None, block: Block) -> Extension:
    eps, width = epsilon(space.dtype), block.shape[1]
    along = None if basis is None else _coefficients(space, basis, block)
    x = block if basis is None else space.keep(block - basis @ along)
    x, gram = _in_range(space, x)
    for done in range(_MOST_ROUNDS):
        lengths = np.sqrt(gram.diagonal().real)
        # Columns that lost most of their length to the basis are largely rounding error.
        kept_length = lengths.min() > 0.5 if done else basis is None
        lengths[lengths == 0] = 1
        values, whitening = np.linalg.eigh(gram / lengths / lengths[:, None])
        whitening /= np.sqrt(np.maximum(values, 8 * eps * max(values[-1], 1)))
        whitening /= lengths[:, None]
        if kept_length and values[0] > 0.5:
            break
        x = space.times(x, whitening)
        if done:
            x = x + eps * space.noise(width)
        x = space.keep(x)
        if basis is not None:
            x = space.keep(x - basis @ _coefficients(space, basis, x))
        gram = space.inner(x, x)
    else:
        raise LinAlgError(f"{space.runner.caller} could not make the columns orthogonal.")
    # The block itself, passed the first test, needs no second reading.
    overlap = gram if x is block else space.inner(x, block)
    rotation, r = np.linalg.qr(adjoint(whitening) @ overlap)
    signs = np.where(r.diagonal().real < 0, -1, 1)
    return Extension(space.times(x, whitening @ (rotation * signs)), along, r * signs[:, None])


def _coefficients(space: Space, basis: Block, x: Block) -> Block:
    with np.errstate(all="ignore"):
        return space.keep(adjoint(basis) @ x)


def _in_range(space: Space, x: Block) -> tuple[Block, np.ndarray]:
    """`x`, its columns scaled if their squares overflow or vanish, and its Gram matrix."""
    gram, limits = space.inner(x, x), np.finfo(space.dtype)
    if np.isfinite(gram).all() and gram.diagonal().real.min() > math.sqrt(limits.tiny):
        return x, gram
    largest = space.runner.compute(abs(x).max(axis=0))
    if not np.isfinite(largest).all():
        raise not_finite(space.runner.caller)
    x = space.keep(x / np.where(largest < limits.tiny, 1, largest))
    return x, space.inner(x, x)
