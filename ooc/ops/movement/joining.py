"""Concatenate computed arrays without making them first.

A `Concat` node joins arrays while they are read, so a part that is computed has to be made, and
perhaps spilled, beforehand. Elementwise work can come after the join instead.

One array between gaps, or joined to its own ends, is an `Extend`. That leaves the expression under it as it
is, so that the planner can tell that rolls and pads of one value are neighbours.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc import graph
from ooc.graph import Node
from ooc.kernel import Elementwise
from ooc.ops.core import cast, elementwise
from ooc.ops.elementwise import ufunc, where

# A part, or the length of a gap whose values do not matter.
Piece = Node | int

# Each different expression is evaluated over the whole result, so only a few are worth it.
_MOST_EXPRESSIONS = 4
# Bounds the work of one join, so that building an expression stays linear in its operations.
_MOST_KERNELS = 64
# Moving a join below a stencil would read its array once for each point, which costs more than a spill.
_MOST_JOINS = 3
# A roll has two parts, and an array that is padded with its own ends has three.
_MOST_TURNS = 3


class _Recipe(NamedTuple):
    kernel: Elementwise
    types: tuple[np.dtype, ...]
    operands: tuple[Node, ...]


def join(pieces: Sequence[Piece], axis: int, dtype: np.dtype) -> Node:
    """Pieces that agree on the other axes, joined along `axis` and cast to `dtype`."""
    try:
        return _Joiner(axis, _MOST_KERNELS).join(tuple(pieces), dtype)
    except _TooLong:
        return _Joiner(axis, None).join(tuple(pieces), dtype)


class _TooLong(Exception):
    """The parts hold too many operations to move the join below them."""


class _Joiner:
    def __init__(self, axis: int, kernels_left: int | None) -> None:
        self.axis = axis
        self.kernels_left = kernels_left
        self.done: dict[tuple, Node] = {}
        # How many different joins each array has been the longest part of.
        self.joins: Counter[Node] = Counter()

    def length(self, piece: Piece) -> int:
        return piece.shape[self.axis] if isinstance(piece, Node) else piece

    def resized(self, x: Node, length: int) -> tuple[int, ...]:
        return (*x.shape[: self.axis], length, *x.shape[self.axis + 1 :])

    def join(self, pieces: tuple[Piece, ...], dtype: np.dtype) -> Node:
        if (pieces, dtype) not in self.done:
            self.done[pieces, dtype] = self._join(pieces, dtype)
        return self.done[pieces, dtype]

    def _join(self, pieces: tuple[Piece, ...], dtype: np.dtype) -> Node:
        any_part = next(piece for piece in pieces if isinstance(piece, Node))
        shape = self.resized(any_part, sum(map(self.length, pieces)))
        pieces = tuple(piece for piece in pieces if self.length(piece))
        parts = [piece for piece in pieces if isinstance(piece, Node)]
        if 0 in shape or not parts:
            return graph.broadcast(graph.constant(0, dtype), shape)
        if len(pieces) == 1:
            return cast(parts[0], dtype)
        inner, places = unviewed = graph.unview(parts[0])
        if self.axis not in places and all(graph.unview(part) == unviewed for part in parts):
            return graph.view(cast(inner, dtype), places, shape)
        if (extension := self._extension(pieces, parts)) is not None:
            return cast(extension, dtype)
        if self.kernels_left is not None:
            base = graph.unmove(max(parts, key=self.length))[0]
            self.joins[base] += base.size > 1
            if self.joins[base] > _MOST_JOINS:
                raise _TooLong
            calls = {part: _call(part) for part in parts}
            kinds = {call and (call.kernel, call.types) for call in calls.values()}
            if len(kinds) == 1 and None not in kinds:
                return cast(self._one_kernel(pieces, calls, parts[0].dtype), dtype)
            # A part much shorter than the result is cheaper to make first.
            large = [i for i, p in enumerate(pieces) if isinstance(p, Node) and calls[p]]
            large = [i for i in large if 16 * self.length(pieces[i]) >= shape[self.axis]]
            if 0 < len(large) <= _MOST_EXPRESSIONS:
                return self._chosen(pieces, large, dtype)
        zero = graph.constant(0, dtype)
        filled = [
            p if isinstance(p, Node) else graph.broadcast(zero, self.resized(any_part, p)) for p in pieces
        ]
        return graph.concat(filled, self.axis, dtype)

    def _extension(self, pieces: tuple[Piece, ...], parts: list[Node]) -> Node | None:
        """The pieces as one array that goes on beyond its ends, if that is what they are."""
        length = sum(map(self.length, pieces))
        if len(parts) == 1:
            before = sum(map(self.length, pieces[: pieces.index(parts[0])]))
            return graph.extended(parts[0], self.axis, range(-before, length - before), wraps=False)
        if len(parts) < len(pieces) or len(parts) > _MOST_TURNS or not (found := self._sliced_from(parts)):
            return None
        whole, start = found
        position = start
        for part in parts:
            stop = position + self.length(part)
            taken = [range(position, stop) if i == self.axis else range(n) for i, n in enumerate(whole.shape)]
            if stop > self.length(whole) or graph.sliced(whole, taken) != part:
                return None
            position = stop % self.length(whole)
        return graph.extended(whole, self.axis, range(start, start + length), wraps=True)

    def _sliced_from(self, parts: list[Node]) -> tuple[Node, int] | None:
        """A guess at the least array that all parts are slices of, and where the first starts in it."""
        longest, places = graph.unview(max(parts, key=self.length))
        base, ranges = _unsliced(longest)
        slices = [_unsliced(graph.unview(part)[0]) for part in parts]
        if self.axis not in places or any(x != base for x, _ in slices):
            return None
        axis = places.index(self.axis)
        step, taken = ranges[axis].step, [own[axis] for _, own in slices]
        ends = sorted((end for positions in taken for end in (positions[0], positions[-1])), reverse=step < 0)
        span = range(ends[0], ends[-1] + (1 if step > 0 else -1), step)
        if taken[0][0] not in span:
            return None
        whole = graph.sliced(base, [*ranges[:axis], span, *ranges[axis + 1 :]])
        return graph.view(whole, places, self.resized(parts[0], len(span))), span.index(taken[0][0])

    def _one_kernel(self, pieces: tuple[Piece, ...], calls: dict, dtype: np.dtype) -> Node:
        if not self.kernels_left:
            raise _TooLong
        self.kernels_left -= 1
        kernel, types, _ = next(iter(calls.values()))
        operands = [
            self.join(tuple(calls[p].operands[i] if isinstance(p, Node) else p for p in pieces), wanted)
            for i, wanted in enumerate(types)
        ]
        return elementwise(kernel, operands, dtype)

    def _chosen(self, pieces: tuple[Piece, ...], large: list[int], dtype: np.dtype) -> Node:
        """Stretch each of the pieces `large` over the whole result, and choose by position."""
        edges = [0, *itertools.accumulate(map(self.length, pieces))]
        rest = tuple(self.length(p) if i in large else p for i, p in enumerate(pieces))
        result = self.join(rest, dtype) if any(isinstance(p, Node) for p in rest) else None
        for i in large:
            stretched = self.join((edges[i], pieces[i], edges[-1] - edges[i + 1]), dtype)
            inside = within(stretched.shape, self.axis, range(edges[i], edges[i + 1]))
            result = stretched if result is None else where(inside, stretched, result)
        assert result is not None
        return result


def _unsliced(x: Node) -> tuple[Node, Sequence[range]]:
    return (x.operands[0], x.ranges) if isinstance(x, graph.Slice) else (x, [range(n) for n in x.shape])


def within(shape: tuple[int, ...], axis: int, positions: range) -> Node:
    """Whether each element's position along `axis` is among `positions`, which ascend."""
    position = graph.iota(shape, axis)
    if len(positions) == 1:
        return ufunc(np.equal, position, positions[0])
    after = ufunc(np.greater_equal, position, positions[0])
    inside = ufunc(np.logical_and, after, ufunc(np.less_equal, position, positions[-1]))
    if positions.step == 1:
        return inside
    on_step = ufunc(np.equal, ufunc(np.fmod, position, positions.step), positions[0] % positions.step)
    return ufunc(np.logical_and, inside, on_step)


def _call(x: Node) -> _Recipe | None:
    """`x` as an elementwise kernel on operands of its own shape, if it is one."""
    moves: list[Node] = []
    while isinstance(x, graph.MOVES) and len(moves) < 8:
        if isinstance(x, graph.View) and x.size > x.operands[0].size:
            return None
        moves.append(x)
        x = x.operands[0]
    if not (isinstance(x, graph.Apply) and isinstance(x.kernel, Elementwise) and len(x.dtypes) == 1):
        return None
    operands = tuple(graph.view(o, axes, x.shape) for o, axes in zip(x.operands, x.labels, strict=True))
    for move in reversed(moves):
        operands = tuple(graph.moved(move, operand) for operand in operands)
    return _Recipe(x.kernel, tuple(operand.dtype for operand in operands), operands)
