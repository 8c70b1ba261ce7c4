"""Cut a matrix into panels that fit a solver's budget."""

from __future__ import annotations

import math

import numpy as np

# Wider panels make products no faster, and leave more of the work to slower routines. The benchmark job
# "cholesky" shows it.
_WIDEST_PANEL = 2048
# A diagonal block is on the host, and several times in the job that divides by it.
_SQUARES = 16


def panel_width(budget: int, dtype: np.dtype) -> int:
    """The side, a power of two, of the diagonal blocks of a triangular factor."""
    side = math.isqrt(budget // (_SQUARES * dtype.itemsize))
    return min(1 << max(side.bit_length() - 1, 0), _WIDEST_PANEL)


def spans(length: int, width: int) -> list[tuple[int, int]]:
    return [(start, min(start + width, length)) for start in range(0, length, width)]
