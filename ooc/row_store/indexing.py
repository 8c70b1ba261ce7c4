"""Turn a NumPy index into the rows that it touches, and what it picks within each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape


@dataclass(frozen=True)
class RowSelection:
    # Flat and within bounds, but perhaps negative. A slice stays a range, which takes no memory.
    rows: range | np.ndarray
    table_rows: int
    # The result's shape is `outer` for the rows, then `inner` for what the index `within` leaves of each.
    outer: Shape
    inner: Shape
    within: tuple[Any, ...]

    @property
    def shape(self) -> Shape:
        return self.outer + self.inner

    def pieces(self, size: int) -> Iterator[tuple[slice, np.ndarray]]:
        """At most `size` rows at a time: their place among the selected, and their int64 numbers."""
        for start in range(0, len(self.rows), size):
            part = self.rows[start : start + size]
            rows = np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part
            yield slice(start, start + len(part)), rows.astype(np.int64) % self.table_rows

    def values_for(self, values: np.ndarray, place: slice) -> np.ndarray:
        """One row for each at `place`, from values that have been broadcast to `shape`."""
        if len(self.outer) == 1:
            return values[place]
        if not self.outer:
            return values[np.newaxis]
        # Reshaping would copy all of a broadcast value.
        return values[np.unravel_index(np.arange(place.start, place.stop), self.outer)]


def select(key: Any, shape: Shape, name: str) -> RowSelection:
    parts = key if isinstance(key, tuple) else (key,)
    if parts and parts[0] is Ellipsis and sum(part is not None for part in parts[1:]) >= len(shape):
        parts = parts[1:]
    elif not parts or parts[0] is Ellipsis:
        parts = (slice(None), *parts)
    first, within = parts[0], tuple(_basic(part, name) for part in parts[1:])
    inner = shape[1:]
    if within:
        inner = np.broadcast_to(False, (1, *inner))[(slice(None), *within)].shape[1:]
    if isinstance(first, slice):
        span = range(*first.indices(shape[0]))
        return RowSelection(span, shape[0], (len(span),), inner, within)
    rows = _rows(first, shape[0], name)
    return RowSelection(rows.reshape(math.prod(rows.shape)), shape[0], rows.shape, inner, within)


def _basic(part: Any, name: str) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    index = np.asarray(part)
    if index.ndim or index.dtype.kind not in "iu":
        raise IndexError(
            f"After the rows of {name!r}, only integers and slices are valid indices. "
            "Read whole rows, and index the result."
        )
    return int(index)


def _rows(index: Any, count: int, name: str) -> np.ndarray:
    try:
        rows = np.asarray(index)
    except ValueError:
        raise IndexError(f"The rows asked of {name!r} are ragged. Pass an array of integers.") from None
    if rows.dtype == bool:
        if rows.shape != (count,):
            raise IndexError(
                f"A mask for {name!r} needs one element for each of its {count} rows, "
                f"but has shape {rows.shape}."
            )
        return np.flatnonzero(rows)
    if not rows.size and isinstance(index, list | tuple | range):
        return rows.astype(np.int64)
    if rows.dtype.kind not in "iu":
        raise IndexError(
            f"Rows of {name!r} are chosen by 64-bit or smaller integers, a slice or a mask, "
            f"not by {type(index).__name__} of dtype {rows.dtype}."
        )
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -count <= row < count:
            raise IndexError(f"Row {row} is out of bounds for {name!r}, which has {count} rows.")
    return rows
