"""What the engine needs from a place that takes results."""

from abc import ABC, abstractmethod

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.reader import Reader


class Sink(ABC):
    """An array under construction. Sinks on storage pickle, and many threads and processes write at once."""

    shape: Shape
    dtype: np.dtype
    # The chunk or shard, which is written whole. None if any box may be written.
    chunk: Shape | None = None
    # Whether it lives in this process, so that other processes cannot write to it.
    in_memory = False

    @abstractmethod
    def write(self, origin: Shape, block: np.ndarray) -> None:
        """Store `block`, which may be strided and read-only, and is not kept.

        It covers whole chunks, cut off at the array's edge. Writing it twice, even at once, is harmless.
        """

    def adopt(self, values: np.ndarray) -> None:
        """Take all the values at once. They never change, so a sink in memory may keep them as they are."""
        if values.size:
            self.write((0,) * values.ndim, values)

    def sync(self) -> None:  # noqa: B027
        """Make durable every `write` on this object that has returned."""

    def paths(self) -> tuple[str, ...]:
        """The local files or folders that a process must see in order to write this."""
        return ()

    @abstractmethod
    def reader(self) -> Reader:
        """The values written, for later stages of the same job."""
