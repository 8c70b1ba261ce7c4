"""Read large stretches of a local file straight from the disk, past Linux's page cache.

On a fast disk, filling the cache and copying from it takes longer than the disk does, and takes the
processor from the kernels. What is cached already is still read from there. Looking leaves one page in
the cache, so a stretch that is wanted again takes the usual way, and is cached from then on.
"""

import ctypes
import os
import re
import sys
import time
from collections import Counter

import numpy as np

_PAGE = 4096
_LEAST_BYTES = 2**20
# Where requests are slower than this, the disk is the limit either way, and the cache is worth having.
_SLOW_BYTES_PER_SECOND, _MOST_SLOW_READS = 150e6, 8
# Before 5.10, a fork in another thread could lose what the disk was writing to our memory.
_SUPPORTED = sys.platform == "linux" and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (
    5,
    10,
)

# For each device, by how many the slow reads lead the fast ones.
_slow_reads: Counter[int] = Counter()


def read_uncached(descriptor: int, offset: int, out: np.ndarray) -> range:
    """Fill most of the bytes `out` from `offset`, or none where that would not pay. Returns which."""
    if not _SUPPORTED or len(out) < _LEAST_BYTES:
        return range(0)
    device = os.fstat(descriptor).st_dev
    if _slow_reads[device] >= _MOST_SLOW_READS:
        return range(0)
    # The disk moves whole pages to whole pages.
    in_file, in_memory = -offset % _PAGE, -out.ctypes.data % _PAGE
    length = (len(out) - max(in_file, in_memory)) // _PAGE * _PAGE
    began = time.perf_counter()
    if not _read_pages(descriptor, offset + in_file, out[in_memory : in_memory + length]):
        return range(0)
    slow = length < (time.perf_counter() - began) * _SLOW_BYTES_PER_SECOND
    _slow_reads[device] = max(_slow_reads[device] + (1 if slow else -1), -_MOST_SLOW_READS)
    if in_file != in_memory:
        ctypes.memmove(out.ctypes.data + in_file, out.ctypes.data + in_memory, length)
    return range(in_file, in_file + length)


def _read_pages(descriptor: int, offset: int, out: np.ndarray) -> bool:
    """False if they are cached, and after any error: the usual way then succeeds, or reports it."""
    import fcntl

    try:
        # The same file, with flags of its own.
        with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as file:
            if _is_cached(file.fileno(), offset + len(out) // 2):
                return False
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            return os.preadv(file.fileno(), [out], offset) == len(out)
    except OSError:
        return False


def _is_cached(descriptor: int, offset: int) -> bool:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    try:
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    return True
