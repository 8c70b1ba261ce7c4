"""Sort the rows of a tile with NumPy, from inside a compiled kernel.

NumPy sorts with vector instructions, up to ten times as fast as XLA does on a CPU (benchmark: tall-sort).
It gets integers only: XLA's threads flush subnormal floats, which would lose them in a sort.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ooc.kernel import Tile

# A smaller tile is sorted before Python could be called, and NumPy takes longer to start on a shorter lane.
_LEAST_ELEMENTS, _SHORTEST_LANE = 2**15, 6
# A thread takes this many elements at a time, so that one that is held up leaves its share to the others.
_PIECE = 2**17
# How many times faster than XLA's own it is, for the planner.
SPEED_UP = 8


def suits(tile: Tile, lane: int) -> bool:
    """Whether it pays for the first operand, in lanes of that length."""
    large = math.prod(tile.operand_shape()) >= _LEAST_ELEMENTS and lane >= _SHORTEST_LANE
    return large and tile.platform == "cpu" and tile.dtypes[0].kind != "c"


def sort(keys: jax.Array) -> jax.Array:
    """The integers of each row in order."""
    # For narrow integers "stable" means a radix sort.
    kind: Any = "stable" if keys.dtype.itemsize == 1 else None
    return _in_place(keys, lambda rows: rows.sort(kind=kind))


def argsort(keys: jax.Array) -> jax.Array:
    """The positions that a stable sort takes each row of int64 from."""
    return _in_place(keys, lambda rows: np.copyto(rows, rows.argsort(kind="stable")))


def _in_place(keys: jax.Array, change: Callable[[np.ndarray], None]) -> jax.Array:
    lane = keys.shape[-1]
    step = max(_PIECE // lane, 1)

    def run(_context: Any, result: Any, _keys: Any) -> None:
        rows = np.asarray(result).reshape(-1, lane)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with ThreadPoolExecutor(cores, "ooc-sort") as threads:
            list(threads.map(change, (rows[first : first + step] for first in range(0, len(rows), step))))

    like = jax.ShapeDtypeStruct(keys.shape, keys.dtype)
    return buffer_callback(run, like, input_output_aliases={0: 0})(keys)
