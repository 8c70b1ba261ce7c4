"""The largest eigenpairs of a Hermitian map, by block Lanczos with thick restarts."""

from __future__ import annotations

import math
import numbers
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc.linalg.basis import Space, extend
from ooc.linalg.operands import Block, adjoint, double, epsilon
from ooc.namespace.loops import ArrayRunner

# A pass with fewer columns than this is bound by reading, and so no faster. The benchmark job
# "svd" runs at this width.
_NARROWEST_BLOCK = 32
_MOST_BLOCKS, _FEWEST_BLOCKS = 16, 4
# The projected matrix, its eigenvectors and LAPACK's workspace.
_SQUARES = 6


class Pairs(NamedTuple):
    """Largest first, a block of them. The first `accepted` have been accepted."""

    values: np.ndarray
    vectors: Block
    accepted: int


def _iterations_needed(excesses: list[float]) -> float:
    """At the latest rate. The first few iterations say little about it."""
    if len(excesses) < 4:
        return 0
    return math.log(excesses[-1]) / max(math.log(excesses[-2] / excesses[-1]), 1e-3)


@dataclass
class Lanczos:
    space: Space
    width: int
    # The most columns that the basis may have, and the bytes that the iteration holds on the host.
    capacity: int
    nbytes: int
    tol: float
    iterations_left: int
    # The largest ratio of an accepted pair's residual to its limit.
    excess: float = 0.0

    @staticmethod
    def fitted(
        runner: ArrayRunner, length: int, dtype: np.dtype, k: int, tol: float | None, maxiter: int, seed: int
    ) -> Lanczos:
        """The widest blocks and the longest basis that the budget allows."""
        if not 1 <= operator.index(k) <= length:
            raise ValueError(f"{runner.caller} needs k from 1 to {length}, the shorter side of a, not {k}.")
        if tol is None:
            tol = 1e-5 if epsilon(dtype) > 1e-10 else 1e-10
        if not (isinstance(tol, numbers.Real) and 0 <= tol < 1):
            raise ValueError(f"tol={tol!r} is not a relative tolerance. Pass a number from 0 up to 1.")
        if operator.index(maxiter) < 1:
            raise ValueError(f"maxiter must be at least 1, not {maxiter}.")
        square = _SQUARES * double(dtype).itemsize
        runner.require_memory(
            4 * square * min(_FEWEST_BLOCKS * k, length) ** 2,
            f"it solves a dense problem of {min(_FEWEST_BLOCKS * k, length)} unknowns in each iteration",
            ", or a smaller k",
        )
        side = math.isqrt(runner.budget // (4 * square))
        width = min(max(_NARROWEST_BLOCK, -(-(k + k // 2) // 16) * 16), max(side // 8, k), length)
        capacity = min(side, max(_MOST_BLOCKS * _NARROWEST_BLOCK, 6 * width), length)
        # Appending copies the basis, and a few more blocks are alive besides.
        column, spare = length * dtype.itemsize, 6 * width + 2 * k
        affordable = ((runner.budget // 2 - square * capacity**2) // column - spare) // 2
        on_host = affordable >= min(_FEWEST_BLOCKS * width, length)
        capacity = min(capacity, affordable) if on_host else capacity
        nbytes = square * capacity**2 + on_host * column * (2 * capacity + spare)
        space = Space(runner, length, dtype, on_host=on_host, seed=operator.index(seed))
        return Lanczos(space, width, capacity, nbytes, max(float(tol), epsilon(dtype)), maxiter)

    @property
    def least_persisted(self) -> int:
        """The bytes of a block, its image and what the basis leaves of that. Each iteration adds a block."""
        space = self.space
        return 0 if space.on_host else 3 * self.width * space.length * space.dtype.itemsize

    def run(
        self,
        apply: Callable[[Block], Block],
        limits: Callable[[np.ndarray], np.ndarray],
        start: Block | None = None,
        locked: Block | None = None,
        *,
        check_symmetry: bool = False,
        patience: float = math.inf,
    ) -> Pairs:
        """Iterate, orthogonally to `locked`, until the leading residuals are within `limits(values)`.

        It gives up, and accepts nothing, once it seems to need more than `patience` further iterations.
        """
        space, history = self.space, []
        skipped = 0 if locked is None else locked.shape[1]
        room = space.length - skipped
        width = min(self.width, room)
        if start is None or start.shape[1] < width:
            noise = space.noise(width - (0 if start is None else start.shape[1]))
            start = noise if start is None else space.join(start, noise)
        block = space.keep(extend(space, locked, space.keep(start[:, :width])).q)
        basis = block if locked is None else space.join(locked, block)
        projected = np.zeros((width, width), double(space.dtype))
        while True:
            size, last = len(projected), block.shape[1]
            block, projected[:, -last:], coupling = self._step(basis, apply(block), skipped)
            self.iterations_left -= 1
            values, rotation = np.linalg.eigh(projected, UPLO="U")
            values, rotation = values[::-1], rotation[:, ::-1]
            if check_symmetry and abs(projected - adjoint(projected)).max() > 1e-4 * abs(values).max():
                raise ValueError(
                    f"{space.runner.caller} needs a symmetric or Hermitian matrix, and a is not. "
                    "Pass (a + a.T) / 2, or use truncated_svd."
                )
            coupling = coupling @ rotation[-last:]
            allowed = limits(values)
            residuals = np.hypot.reduce(abs(coupling[:, : len(allowed)]), axis=0, initial=0)
            excess = (residuals / np.maximum(allowed, np.finfo(float).tiny)).max()
            history.append(excess)
            done = excess <= 1 or self.iterations_left <= 0
            if done or _iterations_needed(history) > patience:
                self.excess = max(self.excess, excess * done)
                vectors = space.keep(space.times(basis[:, skipped:], rotation[:, :width]))
                return Pairs(values[:width], vectors, len(allowed) * int(done))
            if size + block.shape[1] > self.capacity:
                size = self.capacity // 2
                kept = space.keep(space.times(basis[:, skipped:], rotation[:, :size]))
                basis = kept if locked is None else space.join(locked, kept)
                projected, coupling = np.diag(values[:size]).astype(projected.dtype), coupling[:, :size]
                del kept
            else:
                coupling = coupling @ adjoint(rotation)
            basis = space.join(basis, block)
            projected = np.pad(projected, (0, block.shape[1]))
            projected[size:, :size] = coupling

    def _step(self, basis: Block, image: Block, skipped: int) -> tuple[Block, np.ndarray, np.ndarray]:
        """The next block, and the coefficients of `image` along the basis and along that block."""
        space, left = self.space, self.space.length - basis.shape[1]
        if left >= image.shape[1]:
            q, along, r = extend(space, basis, image)
            return space.keep(q), space.runner.compute(along)[skipped:], r
        along = space.inner(basis, image)[skipped:]
        if not left:
            return image[:, :0], along, along[:0]
        rest = space.keep(extend(space, basis, space.keep(space.noise(left))).q)
        return rest, along, space.inner(rest, image)

    def warn_unless_converged(self, maxiter: int) -> None:
        if self.excess > 1:
            warnings.warn(
                f"{self.space.runner.caller} did not converge in maxiter={maxiter} iterations: a residual is "
                f"{self.excess:.3g} times what tol={self.tol:.3g} allows. Raise maxiter, tol or memory.",
                RuntimeWarning,
                stacklevel=4,
            )
