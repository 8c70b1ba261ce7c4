"""The distinct values of an array, by an external merge sort that drops repeats as it goes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ooc.blocks.reader import Reader
from ooc.eager.foresight import with_room_for_distinct
from ooc.eager.growing_vector import GrowingVector
from ooc.graph import Node
from ooc.jobs.runner import Runner

# How many sorted runs are merged at once. Each has a chunk in memory meanwhile.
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
    # How often its values have been merged. Runs of equal count are of about equal length.
    merges: int = 0

    def blocks(self, chunk: int) -> Iterator[Columns]:
        for start in range(0, self.length, chunk):
            stop = min(start + chunk, self.length)
            columns = [np.empty(stop - start, column.dtype) for column in self.columns]
            for column, out in zip(self.columns, columns, strict=True):
                column.read((slice(start, stop),), out)
            yield columns


def _entries(values: np.ndarray, start: int, with_details: bool) -> Columns:
    """The unsorted columns for the elements from the position `start` on, less NaN."""
    real = values == values
    details = [np.flatnonzero(real) + start, np.ones(real.sum(), np.int64)] if with_details else []
    return [values[real], *details]


def _united(sets: Sequence[Columns]) -> Columns:
    values, *details = (np.concatenate(columns) for columns in zip(*sets, strict=True))
    if not details or not values.size:
        return [_without_repeats(values), *details]
    order = np.argsort(values, kind="stable")
    values = values[order]
    starts = np.flatnonzero(_starts_a_value(values))
    return (
        values[starts],
        np.minimum.reduceat(details[0][order], starts),
        np.add.reduceat(details[1][order], starts),
    )


def _without_repeats(values: np.ndarray) -> np.ndarray:
    # np.unique may build a hash table, of a size that we could not budget for.
    values = np.sort(values)
    return values[_starts_a_value(values)]


def _starts_a_value(ordered: np.ndarray) -> np.ndarray:
    starts = np.ones(ordered.size, bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts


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
    entry_bytes = sum(dtype.itemsize for dtype in dtypes)
    # Uniting two sets of columns takes about ten times the memory of one.
    length = min(max(runner.budget // (12 * entry_bytes), 1), _LONGEST_PIECE)
    chunk = max(length // _FAN_IN, _SHORTEST_CHUNK)
    # At the end of the last merge, each value is both in a run and in the result.
    x = with_room_for_distinct(runner, x, length, 2 * entry_bytes)

    def collected(sets: Iterable[Columns]) -> list[GrowingVector]:
        vectors = [GrowingVector(dtype, x.size, chunk, runner.options) for dtype in dtypes]
        for columns in sets:
            for vector, column in zip(vectors, columns, strict=True):
                vector.append(column)
        return vectors

    def spilled(sets: Iterable[Columns]) -> _SortedRun:
        vectors = collected(sets)
        return _SortedRun([vector.spill().reader() for vector in vectors], len(vectors[0]))

    def merge_newest() -> None:
        # Merging drops the values that runs have in common. Left until the end, the runs would grow with
        # the length of `x`, however few its distinct values.
        while len(runs) >= _FAN_IN and runs[-_FAN_IN].merges == runs[-1].merges:
            merged = spilled(_merged(runs[-_FAN_IN:], chunk))
            runs[-_FAN_IN:] = [merged._replace(merges=runs[-1].merges + 1)]

    runs: list[_SortedRun] = []
    unspilled: Columns = [np.empty(0, dtype) for dtype in dtypes]
    start = 0
    with runner.holding(runner.budget // 4):
        for _, slab in runner.in_c_order(x, length):
            unspilled = _united([unspilled, _entries(slab.ravel(), start, with_details)])
            start += slab.size
            if unspilled[0].size > max(length, chunk):
                runs.append(spilled([unspilled]))
                unspilled = [np.empty(0, dtype) for dtype in dtypes]
                merge_newest()
    if not runs:
        return [vector.node() for vector in collected([unspilled])]
    # The shortest first, so that the longest are read least often.
    runs = [spilled([unspilled]), *reversed(runs)]
    del unspilled
    while len(runs) > _FAN_IN:
        runs = [*runs[_FAN_IN:], spilled(_merged(runs[:_FAN_IN], chunk))]
    return [vector.node() for vector in collected(_merged(runs, chunk))]
