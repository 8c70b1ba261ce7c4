"""Host memory that kernels use in place: buffers for tiles, and the values that pass between stages."""

from __future__ import annotations

import gc
import math
import mmap
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.memory import MemorySink

# JAX uses a host buffer in place only if it is aligned to this.
ALIGNMENT = 64
# The size of a huge page, with which a buffer is quicker to touch for the first time (benchmark: moments).
_OWN_MAPPING_BYTES = 2**21
# Making and filling a buffer up to this size costs next to nothing.
SMALL_BYTES = 2**18
# The first is nearly always enough. The others are for a busy machine.
_PAUSES = (1e-4, 1e-3, 0.01, 0.1, 0.5)


def new_buffer(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Aligned, and full of NaN where that is cheap, so that padding that reaches a result shows."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= _OWN_MAPPING_BYTES:
        # Unlike the allocator's memory, a mapping goes back to the system as soon as it is let go.
        mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.ndarray(shape, dtype, mapping)
    return _allocated(shape, dtype)


def _allocated(shape: Shape, dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    if nbytes < SMALL_BYTES or dtype.kind == "b":
        raw.fill(1 if dtype.kind == "b" else 0xFF)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


class BufferPool:
    """Passes buffers from one stage to later ones, since fresh pages are slow to touch. For one thread."""

    def __init__(self) -> None:
        # Oldest first.
        self._idle: list[np.ndarray] = []
        self._lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    @property
    def idle_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._idle)

    def reuse(self, shape: Shape, dtype: np.dtype) -> np.ndarray | None:
        """The latest idle buffer of that type and size, which is the likeliest to be in a cache."""
        size = math.prod(shape)
        for i in reversed(range(len(self._idle))):
            if self._idle[i].size == size and self._idle[i].dtype == dtype:
                return self._idle.pop(i).reshape(shape)
        return None

    def give_back(self, buffer: np.ndarray) -> None:
        if buffer.nbytes >= SMALL_BYTES:
            self._idle.append(buffer)

    def shrink(self, nbytes: int) -> None:
        """Free the oldest idle buffers, until at most `nbytes` are left."""
        excess = self.idle_bytes - nbytes
        while excess > 0 and self._idle:
            buffer = self._idle.pop(0)
            excess -= buffer.nbytes
            owner = buffer.base.base if isinstance(buffer.base, np.ndarray) else buffer.base
            # JAX may still refer to the buffer (see `await_loans`), but no kernel does.
            if isinstance(owner, mmap.mmap):
                with suppress(AttributeError, OSError):
                    owner.madvise(mmap.MADV_DONTNEED)

    def lend(self, tile: Any) -> Any:
        """A view for one call of a kernel, by which `await_loans` can tell when JAX has let go."""
        if not isinstance(tile, np.ndarray):
            return tile
        view = tile[...]
        self._lent[id(view)] = view
        return view

    def await_loans(self, leave: int = 0) -> None:
        """Wait until JAX has given back what the last kernels borrowed, but for `leave` bytes.

        It does so a moment after a kernel has finished, and only when Python next collects garbage, of any
        generation. The next stage's memory would otherwise come on top.
        """
        for pause in (0, *_PAUSES):
            if sum(view.nbytes for view in self._lent.values()) <= leave:
                return
            time.sleep(pause)
            gc.collect(0)


class ValueInMemory(MemorySink):
    """A result that later stages use in place. If it is one tile, it stays where its kernel left it."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self._lock = shape, dtype, threading.Lock()
        self._array: np.ndarray | None = None

    @property
    def array(self) -> np.ndarray:  # type: ignore[override]
        with self._lock:
            if self._array is None:
                self._array = _allocated(self.shape, self.dtype)
            return self._array

    def adopt(self, values: np.ndarray) -> None:
        self._array = values
