"""Store a result while counting its reads, and press Ctrl-C at a chosen point."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import ooc
from ooc import graph
from ooc.blocks.memory import MemoryReader
from ooc.blocks.workspaces import checkpoints

X = np.random.default_rng(0).normal(size=(160, 48)).astype(np.float32)
MEMORY = "24kB"


class Metered(MemoryReader):
    """Counts the elements read, and presses Ctrl-C at `limit`."""

    def __init__(self, array, limit=np.inf):
        super().__init__(array)
        self.limit, self.sizes = limit, []

    def read(self, box, out):
        if sum(self.sizes) >= self.limit:
            raise KeyboardInterrupt
        self.sizes.append(out.size)
        super().read(box, out)


def run(expression, path, values=X, limit=np.inf, memory=MEMORY, **arguments):
    """The result's values, and the elements read to make it."""
    reader = Metered(values, limit)
    stored = expression(ooc.Array(graph.source(reader))).store(path, memory=memory, **arguments)
    return stored.compute(), sum(reader.sizes)


def interrupt(expression, path, limit=0.8 * X.size, **arguments):
    with pytest.raises(KeyboardInterrupt):
        run(expression, path, limit=limit, **arguments)
    assert not path.exists()


def double(x):
    return x * 2


@contextmanager
def ctrl_c_at_checkpoint(wanted):
    """Interrupt just after the first checkpoint whose facts are `wanted`."""
    write = checkpoints.write_checkpoint

    def write_and_stop(path, facts, arrays):
        write(path, facts, arrays)
        if wanted(facts):
            raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "write_checkpoint", write_and_stop), pytest.raises(KeyboardInterrupt):
        yield
