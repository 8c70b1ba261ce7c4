"""Keep the chunks that overlapping tiles share, so that each is read and decoded once.

A tile with a window reaches into the chunks around its own, and a chunk that is compressed, or has a
checksum, is read whole for the sake of one row. The cache holds such a chunk until every part of it has been
asked for. After that only windows can come back to it, so it keeps just the margins. A sweep over a matrix
therefore holds about one row of chunks.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np

from ooc import graph
from ooc.blocks.boxes import Box, Shape, box_at, box_shape, chunks_in, whole_box
from ooc.blocks.reader import Reader
from ooc.graph import Node, Slice, Source

# The chunks of which some part has yet to be asked for are remembered, even without their values, up to this.
_MOST_RECORDS = 2**14

# Boxes of a chunk with their values: all of it, or its margins.
_Pieces = list[tuple[Box, np.ndarray]]


def with_chunk_cache(node: Node, halos: Shape, capacity: int, threads: int) -> Node:
    """`node` with a cache of `capacity` bytes, for `threads` that read tiles which overlap by `halos`."""

    def is_worth_caching(x: Source) -> bool:
        layout = x.reader.layout
        fits = threads * math.prod(layout.chunk) * x.dtype.itemsize <= capacity
        return layout.stored and fits and x.ndim == node.ndim and not x.reader.packing

    cache, wanted = _ChunkCache(halos, capacity), dict[Source, list[Box]]()
    for user in (None, *graph.walk([node])):
        for x in user.operands if user else [node]:
            if isinstance(x, Source) and is_worth_caching(x):
                ranges = user.ranges if isinstance(user, Slice) else map(range, x.shape)
                box = tuple(slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in ranges)
                wanted.setdefault(x, []).append(box)
    cached: dict[Node, Node] = {
        x: graph.as_stored(_CachedReader(x.reader, _around(boxes), cache)) for x, boxes in wanted.items()
    }
    return graph.substitute([node], cached)[0]


def close_chunk_cache(node: Node) -> None:
    """Free the chunks now, whatever still refers to `node`."""
    for reader in graph.readers([node]):
        if isinstance(reader, _CachedReader):
            reader.cache.clear()


def margin_share(halos: Sequence[int], chunk: Shape) -> float:
    """How much of a chunk its margins hold, at most 1."""
    return min(sum(2 * halo / side for halo, side in zip(halos, chunk, strict=True)), 1)


class _CachedReader(Reader):
    def __init__(self, inner: Reader, wanted: Box, cache: _ChunkCache) -> None:
        self.inner, self.wanted, self.cache = inner, wanted, cache
        self.shape, self.dtype, self.layout, self.name = inner.shape, inner.dtype, inner.layout, inner.name
        self.token = f"cached {inner.token}"

    def read(self, box: Box, out: np.ndarray) -> None:
        # Those that are held come first, since they may then give up their room to the others.
        parts = sorted(chunks_in(box, self.layout.chunk), key=lambda part: self.cache.lacks(self, part[0]))
        # A chunk that another thread is reading is left to the last, so that the two decode side by side.
        for wait in (False, True):
            parts = [part for part in parts if not self.cache.copy(self, *part[:2], out[part[2]], wait)]

    def fingerprint(self) -> str | None:
        return self.inner.fingerprint()

    def chunk_box(self, index: Shape) -> Box:
        sides = zip(index, self.layout.chunk, self.shape, strict=True)
        return tuple(slice(i * n, min((i + 1) * n, size)) for i, n, size in sides)


class _ChunkCache:
    def __init__(self, halos: Shape, capacity: int) -> None:
        self._halos, self._room = halos, capacity
        self._changed = threading.Condition()
        # Least recently used first.
        self._held: OrderedDict[tuple, _Pieces] = OrderedDict()
        self._being_read: set[tuple] = set()
        self._unasked: OrderedDict[tuple, list[Box]] = OrderedDict()

    def lacks(self, reader: _CachedReader, index: Shape) -> bool:
        return (reader.token, index) not in self._held

    def copy(self, reader: _CachedReader, index: Shape, box: Box, out: np.ndarray, wait: bool) -> bool:
        """Fill `out` from `box` of a chunk. Without `wait`, False if another thread is reading that."""
        key, place = (reader.token, index), reader.chunk_box(index)
        with self._changed:
            if key in self._being_read and not wait:
                return False
            self._changed.wait_for(lambda: key not in self._being_read)
            if found := next((piece for piece in self._held.get(key, ()) if _holds(piece[0], box)), None):
                self._held.move_to_end(key)
            else:
                self._being_read.add(key)
                self._drop(key)
                self._take_room(math.prod(box_shape(place)) * reader.dtype.itemsize)
        where, values = found or self._read(reader, key, place)
        out[...] = values[_relative(box, where)]
        if values.shape == box_shape(place):
            self._note(key, box, _relative(_common(reader.wanted, place), place), values)
        return True

    def clear(self) -> None:
        with self._changed:
            for key in list(self._held):
                self._drop(key)

    def _read(self, reader: _CachedReader, key: tuple, place: Box) -> tuple[Box, np.ndarray]:
        try:
            values = np.empty(box_shape(place), reader.dtype)
            reader.inner.read(place, values)
            piece = whole_box(values.shape), values
            with self._changed:
                self._held[key] = [piece]
            return piece
        finally:
            with self._changed:
                self._being_read.remove(key)
                self._changed.notify_all()

    def _note(self, key: tuple, asked: Box, wanted: Box, values: np.ndarray) -> None:
        """Record that a box of a whole chunk was asked for, and cut it to its margins if none is left."""
        with self._changed:
            if left := [x for box in self._unasked.pop(key, [wanted]) for x in _without(box, asked)]:
                self._unasked[key] = left
                if len(self._unasked) > _MOST_RECORDS:
                    self._unasked.popitem(last=False)
            elif key in self._held and margin_share(self._halos, box_shape(wanted)) < 1:
                self._drop(key)
                self._held[key] = [(box, values[box].copy()) for box in _margins(wanted, self._halos)]
                self._room -= sum(margin.nbytes for _, margin in self._held[key])

    def _drop(self, key: tuple) -> None:
        self._room += sum(values.nbytes for _, values in self._held.pop(key, ()))

    def _take_room(self, nbytes: int) -> None:
        self._room -= nbytes
        while self._room < 0 and self._held:
            self._drop(next(iter(self._held)))


def _margins(box: Box, halos: Shape) -> Iterator[Box]:
    for axis, (side, halo) in enumerate(zip(box, halos, strict=True)):
        for start in (side.start, side.stop - halo) if halo else ():
            yield (*box[:axis], slice(start, start + halo), *box[axis + 1 :])


def _around(boxes: list[Box]) -> Box:
    return tuple(
        slice(min(x.start for x in sides), max(x.stop for x in sides)) for sides in zip(*boxes, strict=True)
    )


def _common(first: Box, second: Box) -> Box:
    """Some side is empty or backwards if they do not meet."""
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def _holds(outer: Box, inner: Box) -> bool:
    return _common(outer, inner) == inner


def _relative(box: Box, outer: Box) -> Box:
    return box_at([a.start - b.start for a, b in zip(box, outer, strict=True)], box_shape(box))


def _without(box: Box, taken: Box) -> Iterator[Box]:
    """The boxes that make up what is left of `box`."""
    common = _common(box, taken)
    if any(side.start >= side.stop for side in common):
        yield box
        return
    for axis, (side, inner) in enumerate(zip(box, common, strict=True)):
        for rest in (slice(side.start, inner.start), slice(inner.stop, side.stop)):
            if rest.start < rest.stop:
                yield (*common[:axis], rest, *box[axis + 1 :])
