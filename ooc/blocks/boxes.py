"""Boxes of an array, and the grids that cut them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

Shape = tuple[int, ...]
# Every slice has an integer start and stop within the array, and no step.
Box = tuple[slice, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def position_in(grid: Sequence[int], index: Sequence[int]) -> int:
    """How many indices of `grid` come before `index` in C order."""
    position = 0
    for count, step in zip(grid, index, strict=True):
        position = position * count + step
    return position


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_at(origin: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))


def box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def corner(array: np.ndarray, shape: Iterable[int]) -> np.ndarray:
    """A view of at most `shape` from the start of `array`, even if it has no axes."""
    key: tuple = (*map(slice, shape), ...)
    return array[key]


def chunks_in(box: Box, chunk: Shape) -> Iterator[tuple[Shape, Box, Box]]:
    """For each chunk that `box` meets, in C order: its index, and the overlap in the chunk and in the box."""
    per_axis = []
    for side, size in zip(box, chunk, strict=True):
        if side.stop <= side.start:
            return
        overlaps = []
        for index in range(side.start // size, ceil_div(side.stop, size)):
            low, high = max(side.start, index * size), min(side.stop, (index + 1) * size)
            in_chunk = slice(low - index * size, high - index * size)
            overlaps.append((index, in_chunk, slice(low - side.start, high - side.start)))
        per_axis.append(overlaps)
    yield from zip(
        *(itertools.product(*([overlap[i] for overlap in axis] for axis in per_axis)) for i in range(3)),
        strict=True,
    )
