"""Send many reads to the disk with one system call, through Linux's asynchronous I/O.

Python has no interface to it, and the C library none either, so the calls go by number.
"""

import ctypes
import errno
import os
import platform
import sys
from typing import NamedTuple

import numpy as np

from ooc.blocks.io.optional_calls import LIBC

MOST_REQUESTS = 256


class _Calls(NamedTuple):
    setup: int
    destroy: int
    submit: int
    wait: int


_NUMBERS = {"x86_64": _Calls(206, 207, 209, 208), "aarch64": _Calls(0, 1, 2, 4)}
_CALLS = _NUMBERS.get(platform.machine()) if sys.platform == "linux" and sys.maxsize > 2**32 else None
# `struct iocb` and `struct io_event`. Zeros in the fields that are left out mean a plain read.
_REQUEST = np.dtype(
    {
        "names": ["number", "descriptor", "address", "length", "offset"],
        "formats": ["u8", "u4", "u8", "u8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_ANSWER = np.dtype(
    {"names": ["number", "result"], "formats": ["u8", "i8"], "offsets": [0, 16], "itemsize": 32}
)

# Queues that no thread is using. Closing one takes tens of milliseconds, and a child inherits none.
_idle: list[int] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _call(number: int, *arguments: int) -> int:
    while (result := LIBC.syscall(*map(ctypes.c_long, (number, *arguments)))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)


def read_many(
    descriptor: int, offsets: np.ndarray, out: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Read each length from its offset into the bytes `out`, from its start on.

    Returns how many bytes each read gave, which is negative after an error. Raises OSError where the
    system has no such calls.
    """
    assert len(offsets) <= MOST_REQUESTS and starts.min() >= 0 and (starts + lengths).max() <= len(out)
    if _CALLS is None or not hasattr(LIBC, "syscall"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    count = len(offsets)
    requests, answers = np.zeros(count, _REQUEST), np.zeros(count, _ANSWER)
    requests["number"], requests["descriptor"] = np.arange(count), descriptor
    requests["address"], requests["length"], requests["offset"] = out.ctypes.data + starts, lengths, offsets
    pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(count, dtype=np.uint64)
    try:
        queue = _idle.pop()
    except IndexError:
        made = ctypes.c_ulong()
        _call(_CALLS.setup, MOST_REQUESTS, ctypes.addressof(made))
        queue = made.value
    try:
        sent = done = 0
        while sent < count:
            sent += _call(_CALLS.submit, queue, count - sent, pointers[sent:].ctypes.data)
        while done < count:
            done += _call(_CALLS.wait, queue, count - done, count - done, answers[done:].ctypes.data, 0)
    except BaseException:
        # This waits for the reads that are under way, which would otherwise write to freed memory.
        _call(_CALLS.destroy, queue)
        raise
    _idle.append(queue)
    return answers["result"][np.argsort(answers["number"])]
