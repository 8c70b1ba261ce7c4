"""Keep a lazy result of `ooc.jit` from seeing what the caller later writes to a NumPy array.

`jax.jit` has read its arguments by the time its result is ready, so programs reuse their buffers. Here the
job runs later. So an array is copied at the call: to memory while there is room, and else to `scratch`. One
that is too large for that is shared, and a job that finds it changed raises an error.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ooc import graph
from ooc.blocks.adapters.numpy_memmap import MappedReader
from ooc.blocks.boxes import Box, Shape, box_shape, chunks_in, whole_box
from ooc.blocks.io.checksums import crc32c
from ooc.blocks.io.space import is_in_memory
from ooc.blocks.io.strided import slab_shape
from ooc.blocks.memory import MemoryReader
from ooc.blocks.reader import Reader
from ooc.blocks.workspaces.scratch import Scratch
from ooc.graph import Node, Source
from ooc.options import Options, resolve

# A copy of this size takes no more memory than the graph that it is part of, so it is not counted.
_UNCOUNTED_BYTES = 2**16
# All other copies in memory share a quarter of the budget, within these bounds. The least fits the allowance
# for JAX's runtime. The most is low because the job may be given a smaller budget than the call had.
_LEAST_ROOM, _MOST_ROOM = 2**24, 2**26
# Copying more than this to disk would take seconds of a call that is meant to be lazy.
_LARGEST_COPY = 2**30
_SLAB_BYTES = 2**21
# A file's time stamps move in ticks of up to 10 ms, so a write within this time of the last may not show.
_TICK_SECONDS = 0.02

# The bytes of each copy in memory that a lazy array still refers to.
_copies: weakref.WeakKeyDictionary[Reader, int] = weakref.WeakKeyDictionary()
_counting = threading.Lock()


def as_of_now(x: Node, name: str) -> Node:
    """`x`, which has just been made from an array with axes, with the values that this has now."""
    source, axes = graph.unview(x)
    if not (isinstance(source, Source) and isinstance(source.reader, MemoryReader | MappedReader)):
        return x
    if not source.size:
        return x
    if isinstance(reader := source.reader, MemoryReader) and 0 in reader.array.strides:
        # What `numpy.broadcast_to` repeats is copied once.
        once = reader.array[tuple(slice(None if stride else 1) for stride in reader.array.strides)]
        return graph.view(graph.broadcast(_kept(graph.constant(once), name), source.shape), axes, x.shape)
    return _kept(x, name)


def _kept(x: Node, name: str) -> Node:
    (reader,) = graph.readers([x])
    options = resolve({})
    kept = _in_memory(reader, x.nbytes, options)
    # A cluster's workers may not see this machine's scratch.
    if kept is None and x.nbytes <= _LARGEST_COPY and options.executor is None:
        # Without space on the disk, sharing is still safe.
        with suppress(OSError):
            kept = _on_disk(reader, x.nbytes, options)
    node = Source((), reader.shape, reader.dtype, kept or _WatchedReader(reader, name))
    return graph.transpose(node, range(node.ndim)[::-1]) if reader.transposed else node


def _in_memory(reader: Reader, nbytes: int, options: Options) -> Reader | None:
    with _counting:
        counted = nbytes > _UNCOUNTED_BYTES
        if counted and nbytes + sum(_copies.values()) > min(
            max(options.budget // 4, _LEAST_ROOM), _MOST_ROOM
        ):
            return None
        copy = MemoryReader(np.empty(reader.shape, reader.dtype))
        if counted:
            _copies[copy] = nbytes
    reader.read(whole_box(reader.shape), copy.array)
    return copy


def _slab(reader: Reader) -> Shape:
    return slab_shape(reader.shape, _SLAB_BYTES // reader.dtype.itemsize)


def _slabs(reader: Reader) -> Iterator[tuple[Box, np.ndarray]]:
    for _, _, box in chunks_in(whole_box(reader.shape), _slab(reader)):
        values = np.empty(box_shape(box), reader.dtype)
        reader.read(box, values)
        yield box, values


def _on_disk(reader: Reader, nbytes: int, options: Options) -> Reader:
    """The files last as long as the reader."""
    scratch = Scratch(options.scratch, options.storage_options)
    scratch.require(nbytes, 2 * nbytes // _SLAB_BYTES + 1)
    sink = scratch.spill("argument", reader.shape, reader.dtype, _slab(reader))
    for box, values in _slabs(reader):
        sink.write(tuple(side.start for side in box), values)
    return sink.reader()


class _WatchedReader(Reader):
    """The caller's own array, which is compared before and after each job with what it was."""

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self.name = reader, name
        self.shape, self.dtype, self.layout = reader.shape, reader.dtype, reader.layout
        # A file on a disk has time stamps to tell of writes. Anything else has to be read.
        paths = reader.paths()
        self._stamped = bool(paths and reader.fingerprint()) and not any(map(is_in_memory, paths))
        if self._stamped and any(time.time() - os.stat(path).st_ctime < _TICK_SECONDS for path in paths):
            time.sleep(_TICK_SECONDS)
        self._version = self._current_version()
        # Two calls on one buffer must not become one node, of which only one reader would be checked.
        self.token = repr((reader.token, self._version))

    def _current_version(self) -> int | str | None:
        if self._stamped:
            return self._reader.fingerprint()
        checksum = 0
        for _, values in _slabs(self._reader):
            checksum = crc32c(values.reshape(-1).view(np.uint8), checksum)
        return checksum

    def __reduce__(self) -> tuple:
        # A pickle holds the values of an array in memory, so it needs no watching. A file still does.
        if not isinstance(self._reader, MemoryReader):
            return object.__new__, (_WatchedReader,), vars(self)
        self.check()
        return MemoryReader, (self._reader.array,)

    def read(self, box: Box, out: np.ndarray) -> None:
        self._reader.read(box, out)

    def check(self) -> None:
        self._reader.check()
        if self._current_version() != self._version:
            raise ValueError(
                f"{self.name[0].upper()}{self.name[1:]} of an ooc.jit function has changed since the call, "
                "and was too large to copy then. Compute or persist the result before writing to the array, "
                "or pass ooc.asarray(x) to use whatever it holds when the job runs."
            )

    def fingerprint(self) -> str | None:
        return self._reader.fingerprint()

    def paths(self) -> tuple[str, ...]:
        return self._reader.paths()
