"""Reading and writing long vectors a piece at a time, for Python loops that must keep to the budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from ooc import graph
from ooc.blocks.sink import Sink
from ooc.blocks.workspaces.scratch import Scratch
from ooc.graph import Apply, Node
from ooc.jobs import compute as jobs
from ooc.options import Options


def settled(x: Node, options: Options) -> Node:
    """`x` in a form that many small jobs can read without each repeating its computation."""
    computed = any(isinstance(node, Apply) for node in graph.walk([x]))
    return jobs.persist([x], options)[0] if computed else x


def pieces(x: Node, length: int, options: Options) -> Iterator[tuple[int, np.ndarray]]:
    """The elements of `x` in C order, `length` at a time, each piece with the position of its first.

    A quarter of the budget is left for what the caller holds between pieces.
    """
    options = dataclasses.replace(options, memory=options.budget * 3 // 4)
    if x.size <= length:
        yield 0, jobs.compute([x], options)[0].ravel()
        return
    flat = graph.reshape(settled(x, options), [x.size])
    for start in range(0, x.size, length):
        yield start, jobs.compute([graph.sliced(flat, [range(x.size)[start : start + length]])], options)[0]


class GrowingVector:
    """At most `limit` values, appended in order. They stay in memory if they make up one chunk or less."""

    def __init__(self, dtype: np.dtype, limit: int, chunk: int, options: Options) -> None:
        self._limit, self._options = limit, options
        self._buffer = np.zeros(max(min(chunk, limit), 1), dtype)
        self._sink: Sink | None = None
        self._written = self._held = 0

    def append(self, values: np.ndarray) -> None:
        while values.size:
            if self._held == self._buffer.size:
                self.spill()
            part, values = np.split(values, [self._buffer.size - self._held])
            self._buffer[self._held : self._held + part.size] = part
            self._held += part.size

    def spill(self) -> Sink:
        """Write out the buffer. Unless it is full, nothing may be appended afterwards."""
        if self._sink is None:
            scratch = Scratch(self._options.scratch)
            self._sink = scratch.spill("vector", (self._limit,), self._buffer.dtype, self._buffer.shape)
        if self._held:
            self._sink.write((self._written,), self._buffer[: self._limit - self._written])
        self._written, self._held = self._written + self._held, 0
        return self._sink

    def __len__(self) -> int:
        return self._written + self._held

    def node(self) -> Node:
        if self._sink is None:
            return graph.constant(self._buffer[: self._held].copy())
        return graph.sliced(graph.source(self.spill().reader()), [range(len(self))])
