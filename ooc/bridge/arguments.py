"""Give constant arguments the form of stored ones, so that a loop's first step is like its others."""

import numpy as np

from ooc import graph
from ooc.blocks.boxes import Box, Shape
from ooc.blocks.reader import Layout, Reader
from ooc.graph import Node
from ooc.ops.core import known_scalar
from ooc.scheduler.planning.chunking import default_chunks


class _Filled(Reader):
    """One value everywhere, read in tiles like an array on disk."""

    def __init__(self, value: np.ndarray, shape: Shape, where: str) -> None:
        self._value, self.shape, self.dtype = value, shape, value.dtype
        self.layout = Layout(default_chunks(shape, value.itemsize), stored=False)
        self.name = f"the argument {where}"
        self.token = repr((where, shape, str(value.dtype), value.tobytes()))

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._value

    def fingerprint(self) -> str:
        return self.token


def opaque(node: Node, where: str) -> Node:
    """The argument at `where`, such that its value cannot shape the kernels.

    Equal constants are one node and are never read in tiles. So the zeros of a fresh optimiser state, or a
    step count that meets a constant of the function, would otherwise get kernels of their own.
    """
    if (value := known_scalar(node)) is None or not node.size:
        return node
    return graph.source(_Filled(value, node.shape, where))
