"""A vector whose length is known only when the last value has been appended."""

from __future__ import annotations

import numpy as np

from ooc import graph
from ooc.blocks.sink import Sink
from ooc.graph import Node
from ooc.jobs.compute import scratch_for
from ooc.options import Options


class GrowingVector:
    """At most `limit` values, appended in order. They stay in memory if they make up one chunk or less."""

    def __init__(self, dtype: np.dtype, limit: int, chunk: int, options: Options) -> None:
        self._limit, self._options = limit, options
        self._buffer = np.zeros(max(min(chunk, limit), 1), dtype)
        self._sink: Sink | None = None
        self._written = self._buffered = 0

    def append(self, values: np.ndarray) -> None:
        while values.size:
            if self._buffered == self._buffer.size:
                self.spill()
            part, values = np.split(values, [self._buffer.size - self._buffered])
            self._buffer[self._buffered : self._buffered + part.size] = part
            self._buffered += part.size

    def spill(self) -> Sink:
        """Write out the buffer. Unless it is full, nothing may be appended afterwards."""
        if self._sink is None:
            scratch = scratch_for(self._options)
            self._sink = scratch.spill("vector", (self._limit,), self._buffer.dtype, self._buffer.shape)
        if self._buffered:
            self._sink.write((self._written,), self._buffer[: self._limit - self._written])
        self._written, self._buffered = self._written + self._buffered, 0
        return self._sink

    def __len__(self) -> int:
        return self._written + self._buffered

    def node(self, spacing: float | None = None) -> Node:
        """`spacing` is the average step between the values, if they are positions that ascend."""
        if self._sink is None:
            return graph.constant(self._buffer[: self._buffered].copy())
        reader = self.spill().reader()
        reader.spacing = spacing
        return graph.sliced(graph.source(reader), [range(len(self))])
