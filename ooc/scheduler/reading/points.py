"""Group scattered points into boxes that are each worth one read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ooc.blocks.boxes import Shape


def boxes_round(
    points: Sequence[np.ndarray], chunk: Shape, strides: Shape, gap: float, most: int
) -> Iterator[tuple[np.ndarray, list[range]]]:
    """Groups of points, each with the box round it, which lies in one chunk and has up to `most` elements.

    `points` has their coordinates along each axis, and `strides` the bytes from one element of a chunk to the
    next. Points that are more than `gap` bytes apart get different boxes.
    """
    keys, offsets = np.zeros(len(points[0]), np.int64), np.zeros(len(points[0]), np.int64)
    for line, side, stride in zip(points, chunk, strides, strict=True):
        # Where rows are long, a box round the end of one and the start of the next would span both.
        apart = line if stride > gap else line // side
        keys *= int(apart.max()) + 1
        keys += apart
        offsets += line % side * stride
    order = np.lexsort((offsets, keys))
    groups = np.split(
        order, 1 + np.flatnonzero((np.diff(keys[order]) != 0) | (np.diff(offsets[order]) > gap))
    )
    del keys, offsets
    groups.reverse()
    while groups:
        lines = [line[groups[-1]] for line in points]
        members, box = groups.pop(), [range(int(line.min()), int(line.max()) + 1) for line in lines]
        if math.prod(map(len, box)) <= most:
            yield members, box
        else:
            axis = max((axis for axis, side in enumerate(box) if len(side) > 1), key=strides.__getitem__)
            is_early = lines[axis] < box[axis][len(box[axis]) // 2]
            groups += [members[~is_early], members[is_early]]
