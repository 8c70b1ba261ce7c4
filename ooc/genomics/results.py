"""Bring results to the host. They end up in tables, which unlike a job's buffers may exceed the budget."""

from collections.abc import Iterator, Sequence

import numpy as np

from ooc.array import Array
from ooc.namespace.loops import ArrayRunner

# Larger batches are converted no faster, and their float64 temporaries fall out of the caches.
_LARGEST_BATCH = 2**23


def batch_bytes(runner: ArrayRunner) -> int:
    return min(runner.budget // 8, _LARGEST_BATCH)


def row_batches(runner: ArrayRunner, arrays: Sequence[Array]) -> Iterator[list[np.ndarray]]:
    """Compute arrays of one length in one job, and then hand over a few rows of each at a time."""
    stored, length = runner.persist_all(arrays), len(arrays[0])
    rows = min(max(batch_bytes(runner) * length // max(sum(x.nbytes for x in stored), 1), 1), length)
    for slabs in zip(*(runner.slabs(x._node, (rows, *x.shape[1:])) for x in stored), strict=True):
        yield [values for _, values in slabs]


def collected(runner: ArrayRunner, arrays: Sequence[Array]) -> list[np.ndarray]:
    """The values, from one job, even if they do not fit the budget."""
    if sum(x.nbytes for x in arrays) <= runner.budget // 4:
        return runner.compute_nodes([x._node for x in arrays])
    results = [np.empty(x.shape, x.dtype) for x in arrays]
    for x, result in zip(runner.persist_all(arrays), results, strict=True):
        for box, values in runner.in_c_order(x._node, batch_bytes(runner) // x.itemsize):
            result[box] = values
    return results
