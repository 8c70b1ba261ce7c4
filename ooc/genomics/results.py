"""Bring results to the host. They end up in tables, which unlike a job's buffers may exceed the budget."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import ooc
from ooc.array import Array
from ooc.options import resolve

_LARGEST_BATCH = 2**23


def row_batches(arrays: Sequence[Array], options: Mapping[str, Any]) -> Iterator[list[np.ndarray]]:
    """Compute arrays of one length in one job, and then hand over a few rows of each at a time."""
    return _batches(ooc.persist(list(arrays), **options), options)


def _batches(stored: Sequence[Array], options: Mapping[str, Any]) -> Iterator[list[np.ndarray]]:
    length = stored[0].shape[0]
    room = min(resolve(options).budget // 8, _LARGEST_BATCH)
    step = max(room * length // max(sum(x.nbytes for x in stored), 1), 1)
    for start in range(0, length, step):
        yield [x[start : start + step].compute(**options) for x in stored]


def collected(arrays: Sequence[Array], options: Mapping[str, Any]) -> list[np.ndarray]:
    """`ooc.compute`, also for results that do not fit the budget."""
    if sum(x.nbytes for x in arrays) <= resolve(options).budget // 4:
        return list(ooc.compute(*arrays, **options))
    stored = ooc.persist(list(arrays), **options)
    return [np.concatenate([batch[0] for batch in _batches([x], options)]) for x in stored]
