"""Read large stretches of a local file straight from the disk, past Linux's page cache.

On a fast disk, filling the cache and copying from it takes longer than the disk does, and takes the
processor from the kernels. What is cached already is still read from there. Looking leaves one page in
the cache, so a stretch that is wanted again takes the usual way, and is cached from then on.
"""

import ctypes
import errno
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ooc.blocks.io import batched
from ooc.blocks.io.optional_calls import LIBC, stop_reading_ahead

PAGE, _SECTOR = 4096, 512
# Rows pass through an aligned buffer of this size, which stays in the processor's caches.
_STAGING_BYTES = 2**20
# A direct read has no read-ahead to hide the wait for the disk, so it pays only for a long stretch.
_LEAST_BYTES = 2**20
# Where requests are slower than this, the disk is the limit either way, and the cache is worth having.
_SLOW_BYTES_PER_SECOND, _MOST_SLOW_READS = 150e6, 8
# Linux's flag for a read that fails if it would have to wait for the disk. A Python that was built against
# an old C library, as conda-forge's is, can pass no flags to a read, so we call the library ourselves.
_RWF_NOWAIT = 8
SUPPORTED = (
    sys.platform == "linux"
    and hasattr(LIBC, "preadv2")
    and all(hasattr(os, name) for name in ("uname", "preadv", "O_DIRECT"))
    # Before 5.10, a fork in another thread could lose what the disk was writing to our memory.
    and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 10)
)

# For each mounted device, by how many the slow reads lead the fast ones.
_slow_reads: Counter[int] = Counter()
# The same for rows, at which a disk may be slow although it is fast on long stretches.
_slow_rows: Counter[int] = Counter()
# For each mounted device, when its last direct read ended.
_last_read: dict[int, float] = {}
_BUSY_SECONDS = 0.1


def is_being_read(device: int) -> bool:
    return device in _last_read and time.perf_counter() - _last_read[device] < _BUSY_SECONDS


def read_uncached(descriptor: int, offset: int, out: np.ndarray) -> range:
    """Fill most of the bytes `out` from `offset`, or none where that would not pay. Returns which."""
    if not SUPPORTED or len(out) < _LEAST_BYTES:
        return range(0)
    device = os.fstat(descriptor).st_dev
    if _slow_reads[device] >= _MOST_SLOW_READS:
        return range(0)
    # The disk moves whole pages to whole pages.
    in_file, in_memory = -offset % PAGE, -out.ctypes.data % PAGE
    length = (len(out) - max(in_file, in_memory)) // PAGE * PAGE
    began = time.perf_counter()
    if not _read_pages(descriptor, offset + in_file, out[in_memory : in_memory + length]):
        return range(0)
    _note_speed(_slow_reads, device, length, began)
    if in_file != in_memory:
        ctypes.memmove(out.ctypes.data + in_file, out.ctypes.data + in_memory, length)
    return range(in_file, in_file + length)


def _note_speed(slow_reads: Counter[int], device: int, length: int, began: float) -> None:
    _last_read[device] = time.perf_counter()
    slow = length < (_last_read[device] - began) * _SLOW_BYTES_PER_SECOND
    slow_reads[device] = max(slow_reads[device] + (1 if slow else -1), -_MOST_SLOW_READS)


def read_rows_uncached(descriptor: int, offset: int, stride: int, rows: np.ndarray) -> bool:
    """Fill each row of bytes from `offset + i * stride`, or return False where that would not pay.

    A tile of a wide `.npy` file has thousands of rows. Through the cache each takes two calls to the
    system, and the processor for twice as long (benchmark: npy).
    """
    length = rows.shape[1]
    if not SUPPORTED or rows.size < _LEAST_BYTES or not PAGE <= length <= min(stride, _STAGING_BYTES // 4):
        return False
    device = os.fstat(descriptor).st_dev
    if _slow_rows[device] >= _MOST_SLOW_READS:
        return False
    began, done = time.perf_counter(), False
    with suppress(OSError), _reopened(descriptor, offset + len(rows) // 2 * stride + length // 2) as direct:
        if direct is None:
            return False
        done = _read_sectors(direct, offset, stride, rows)
    # A failure counts as a slow read, so that a disk with larger sectors is soon left alone.
    _note_speed(_slow_rows, device, rows.size * done, began)
    return done


def _read_sectors(descriptor: int, offset: int, stride: int, rows: np.ndarray) -> bool:
    length, raw = rows.shape[1], np.empty(_STAGING_BYTES + PAGE, np.uint8)
    staging = raw[-raw.ctypes.data % PAGE :]
    # The disk moves whole sectors to whole sectors, so a row lies as far into one here as in the file.
    step = length + 2 * _SECTOR + (stride - length) % _SECTOR
    count = min((_STAGING_BYTES - _SECTOR) // step, batched.MOST_REQUESTS)
    for first in range(0, len(rows), count):
        part, start = rows[first : first + count], offset + first * stride
        numbers = np.arange(len(part))
        before = (start + numbers * stride) % _SECTOR
        lengths = -(-(before + length) // _SECTOR) * _SECTOR
        places = start % _SECTOR + numbers * step - before
        counts = batched.read_many(descriptor, start + numbers * stride - before, staging, places, lengths)
        if (counts < before + length).any():
            return False
        part[...] = np.ndarray(part.shape, np.uint8, staging, start % _SECTOR, (step, 1))
    return True


def _read_pages(descriptor: int, offset: int, out: np.ndarray) -> bool:
    """False if they are cached, and after any error: the usual way then succeeds, or reports it."""
    try:
        with _reopened(descriptor, offset + len(out) // 2) as direct:
            return direct is not None and os.preadv(direct, [out], offset) == len(out)
    except OSError:
        return False


@contextmanager
def _reopened(descriptor: int, offset: int) -> Iterator[int | None]:
    """A descriptor for direct reads, or None if the byte at `offset` is cached."""
    # Opening this path gives the same file with flags of its own, which other threads' reads do not see.
    path = f"/proc/self/fd/{descriptor}"
    with open(path, "rb", buffering=0) as file:
        cached = _is_cached(file.fileno(), offset)
    if cached:
        yield None
        return
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        yield file.fileno()


def _is_cached(descriptor: int, offset: int) -> bool:
    """Also true where the file system cannot tell, so that it is read the usual way."""
    stop_reading_ahead(descriptor)
    byte = ctypes.c_char()
    # A `struct iovec`: the address and length of the buffer.
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    failed = LIBC.preadv2(descriptor, vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT) < 0
    return not (failed and ctypes.get_errno() == errno.EAGAIN)
