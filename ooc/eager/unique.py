"""The distinct values of an array, by an external merge sort that drops repeats as it goes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ooc.blocks.reader import Reader
from ooc.eager.growing_vector import GrowingVector
from ooc.graph import Node
from ooc.jobs.runner import Runner

_FAN_IN = 8
# Longer pieces sort no faster, and their chunks would be too large for a later job with a smaller budget.
_LONGEST_PIECE = 2**22
_SHORTEST_CHUNK = 16

# Columns of equal length: sorted distinct values, then perhaps where each is first and how often it occurs.
Columns = Sequence[np.ndarray]


class _SortedRun(NamedTuple):
    """Columns on disk."""

    columns: list[Reader]
    length: int

    def blocks(self, chunk: int) -> Iterator[Columns]:
        for start in range(0, self.length, chunk):
            stop = min(start + chunk, self.length)
            columns = [np.empty(stop - start, column.dtype) for column in self.columns]
            for column, out in zip(self.columns, columns, strict=True):
                column.read((slice(start, stop),), out)
            yield columns


def _united(sets: Sequence[Columns]) -> Columns:
    values, *details = (np.concatenate(columns) for columns in zip(*sets, strict=True))
    if not details or not values.size:
        return [_without_repeats(values), *details]
    order = np.argsort(values, kind="stable")
    values = values[order]
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    return (
        values[starts],
        np.minimum.reduceat(details[0][order], starts),
        np.add.reduceat(details[1][order], starts),
    )


def _without_repeats(values: np.ndarray) -> np.ndarray:
    # np.unique may build a hash table, of a size that we could not budget for.
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def _merged(runs: Sequence[_SortedRun], chunk: int) -> Iterator[Columns]:
    streams = [run.blocks(chunk) for run in runs]
    heads = {stream: head for stream in streams if (head := next(stream, None))}
    while heads:
        # No run has anything up to this bound left on disk.
        bound = np.sort(np.array([head[0][-1] for head in heads.values()]))[0]
        ready = []
        for stream, head in list(heads.items()):
            cut = np.searchsorted(head[0], bound, "right")
            ready.append([column[:cut] for column in head])
            rest = [column[cut:] for column in head] if cut < head[0].size else next(stream, None)
            if rest:
                heads[stream] = rest
            else:
                del heads[stream]
        yield _united(ready)


def distinct(runner: Runner, x: Node, with_details: bool) -> list[Node]:
    """The sorted distinct values of `x` but NaN; `with_details`, their first indices and counts too."""
    dtypes = [x.dtype, *[np.dtype(np.int64)] * (2 * with_details)]
    # Uniting two sets of columns takes about ten times the memory of one.
    length = min(max(runner.budget // (12 * sum(dtype.itemsize for dtype in dtypes)), 1), _LONGEST_PIECE)
    chunk = max(length // _FAN_IN, _SHORTEST_CHUNK)

    def collected(sets: Iterable[Columns]) -> list[GrowingVector]:
        vectors = [GrowingVector(dtype, x.size, chunk, runner.options) for dtype in dtypes]
        for columns in sets:
            for vector, column in zip(vectors, columns, strict=True):
                vector.append(column)
        return vectors

    def spilled(sets: Iterable[Columns]) -> _SortedRun:
        vectors = collected(sets)
        return _SortedRun([vector.spill().reader() for vector in vectors], len(vectors[0]))

    runs: list[_SortedRun] = []
    unspilled: Columns = [np.empty(0, dtype) for dtype in dtypes]
    start = 0
    with runner.holding(runner.budget // 4):
        for _, slab in runner.in_c_order(x, length):
            values = slab.ravel()
            real = values == values
            details = [np.flatnonzero(real) + start, np.ones(real.sum(), np.int64)] if with_details else []
            unspilled, start = _united([unspilled, [values[real], *details]]), start + values.size
            if unspilled[0].size > max(length, chunk):
                runs.append(spilled([unspilled]))
                unspilled = [np.empty(0, dtype) for dtype in dtypes]
    if not runs:
        return [vector.node() for vector in collected([unspilled])]
    runs.append(spilled([unspilled]))
    del unspilled
    while len(runs) > _FAN_IN:
        runs = [*runs[_FAN_IN:], spilled(_merged(runs[:_FAN_IN], chunk))]
    return [vector.node() for vector in collected(_merged(runs, chunk))]
