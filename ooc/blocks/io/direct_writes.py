"""Write a large new file straight to the disk, past Linux's page cache.

A file that has to be durable goes to the disk in any case. Filling the cache on the way takes the processor
from the kernels, for longer than a fast disk takes to write (benchmarks: adamw, outer).
"""

from __future__ import annotations

import errno
import mmap
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ooc.blocks.io import durable
from ooc.blocks.io.uncached import PAGE, SUPPORTED, is_being_read

# The disk takes whole pages from whole pages, so the bytes pass through an aligned buffer. It has at most
# half the size of the file, since a plan gives a writer room for one chunk, and encoding takes some.
_MOST_STAGED = 2**21
# A smaller budget is better spent on tiles than on such buffers beside chunks that were gathered.
LEAST_BUDGET = 2**26
# Each write waits for the disk, which pays only for a long one.
_LEAST_STAGED, _LEAST_WRITTEN = 2**20, 2**18
# After that many writes under this speed, so many files take the usual way.
_SLOW_BYTES_PER_SECOND, _MOST_SLOW_WRITES, _FILES_PAUSED = 400e6, 8, 128

# For each mounted device, by how many the slow writes lead the fast ones, and the files left of a pause.
_slow_writes: Counter[int] = Counter()
_paused: Counter[int] = Counter()
# Each thread's buffer is a mapping, which goes back to the system when the thread ends.
_thread = threading.local()


def staged_bytes(about: int) -> int:
    """The memory that writing a file of `about` that many bytes may take."""
    staged = min(about // 2 // PAGE * PAGE, _MOST_STAGED)
    return staged if staged >= _LEAST_STAGED else 0


@contextmanager
def allowed(whether: bool) -> Iterator[None]:
    """For this thread's files."""
    _thread.forbidden = not whether
    try:
        yield
    finally:
        _thread.forbidden = False


def fill(descriptor: int, pieces: Iterable[Any], about: int) -> tuple[int, Any]:
    """Write buffers of `about` that many bytes in all to an empty file. Returns their size and the last."""
    size, piece, staged = 0, b"", staged_bytes(about)
    is_wanted = SUPPORTED and staged and not getattr(_thread, "forbidden", False)
    if not is_wanted or not _has_time(device := os.fstat(descriptor).st_dev):
        for piece in pieces:
            size = durable.write_at(descriptor, piece, size)
        return size, piece
    if not hasattr(_thread, "pages"):
        _thread.pages = mmap.mmap(-1, _MOST_STAGED, access=mmap.ACCESS_COPY)
    staging, held = np.frombuffer(_thread.pages, np.uint8, staged), 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)
        while len(rest):
            count = min(len(rest), len(staging) - held)
            staging[held : held + count], rest = rest[:count], rest[count:]
            if (held := held + count) == len(staging):
                size, held = _write_pages(descriptor, device, staging, size), 0
    whole = held - held % PAGE if held >= _LEAST_WRITTEN else 0
    if whole:
        size = _write_pages(descriptor, device, staging[:whole], size)
    return durable.write_at(descriptor, staging[whole:held], size), piece


def _has_time(device: int) -> bool:
    """Whether to write the next file directly.

    Where a disk is slow or is being read, the processor is not the limit, and the cache keeps more requests
    waiting for the disk than a few writers can (benchmark: elementwise).
    """
    if _paused[device] > 0:
        _paused[device] -= 1
        return False
    return not is_being_read(device)


def _write_pages(descriptor: int, device: int, pages: np.ndarray, offset: int) -> int:
    import fcntl  # Windows has none.

    flags, began = fcntl.fcntl(descriptor, fcntl.F_GETFL), time.perf_counter()
    try:
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            end = durable.write_at(descriptor, pages, offset)
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        # The file system has no direct writes, or took a part that ends inside a page.
        _paused[device] = _FILES_PAUSED
        return durable.write_at(descriptor, pages, offset)
    slow = len(pages) < (time.perf_counter() - began) * _SLOW_BYTES_PER_SECOND
    _slow_writes[device] = max(_slow_writes[device] + (1 if slow else -1), -_MOST_SLOW_WRITES)
    if _slow_writes[device] >= _MOST_SLOW_WRITES:
        _slow_writes[device], _paused[device] = 0, _FILES_PAUSED
    return end
