"""The CRC-32 of a file that is read in pieces, in any order, without reading any of it again."""

import bisect
import functools
import zlib
from collections.abc import Callable

import numpy as np

_POLYNOMIAL = 0xEDB88320
# The polynomial 1. CRC-32 keeps the coefficient of the lowest power in the highest bit.
_ONE = 1 << 31
# A process that was sent a reader never reads the header, which is at most this long.
_LONGEST_HEADER = 2**14
_PIECE = 2**20


class RunningCrc:
    """The runs of a file that have been read so far, each with its CRC-32. Runs that meet become one.

    Reads that are too scattered to keep track of are only counted, and once they add up to the size of
    the file, it is read again in order.
    """

    def __init__(self, size: int) -> None:
        self._size, self._counted = size, 0
        self._starts: list[int] = []
        # For each start, where its run stops, and the run's CRC. None once there were too many.
        self._runs: dict[int, tuple[int, int]] | None = {}

    @property
    def run_count(self) -> int:
        return len(self._starts)

    def add(
        self, offset: int, data: np.ndarray, read: Callable[[int, int], bytes], most_runs: int
    ) -> int | None:
        """Take in bytes that were read at `offset`. Returns the file's CRC if they complete it.

        `read` gives the bytes at an offset and of a length.
        """
        self._counted += len(data)
        if self._runs is None:
            return crc_of(read, self._size) if self._counted >= self._size else None
        self._join(self._runs, offset, data)
        if len(self._starts) > most_runs:
            self._starts, self._runs = [], None
        elif len(self._starts) == 1 and (start := self._starts[0]) <= min(_LONGEST_HEADER, self._size // 2):
            stop, crc = self._runs[start]
            if stop == self._size:
                return _joined(crc_of(read, start), crc, stop - start)
        return None

    def _join(self, runs: dict[int, tuple[int, int]], offset: int, data: np.ndarray) -> None:
        first = bisect.bisect_right(self._starts, offset)
        start, stop, crc = offset, offset, 0
        if first and runs[self._starts[first - 1]][0] >= offset:
            first -= 1
            start = self._starts[first]
            stop, crc = runs.pop(start)
            last = first + 1
        else:
            last = first
        end = offset + len(data)
        while last < len(self._starts) and (following := self._starts[last]) <= end:
            crc = zlib.crc32(data[stop - offset : following - offset].data, crc)
            stop, following_crc = runs.pop(following)
            crc, last = _joined(crc, following_crc, stop - following), last + 1
        runs[start] = max(stop, end), zlib.crc32(data[stop - offset :].data, crc)
        self._starts[first:last] = [start]


def crc_of(read: Callable[[int, int], bytes], size: int) -> int:
    """Of the first `size` bytes that `read` gives."""
    crc = 0
    for offset in range(0, size, _PIECE):
        crc = zlib.crc32(read(offset, min(_PIECE, size - offset)), crc)
    return crc


def _joined(first: int, second: int, second_length: int) -> int:
    """The CRC of two runs in a row. It is linear, and each later byte multiplies that of the first by x⁸."""
    return _product(first, _x_to_the(8 * second_length)) ^ second


def _product(a: int, b: int) -> int:
    """Of two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a, b = a << 1 & 0xFFFFFFFF, b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=256)
def _x_to_the(power: int) -> int:
    if power < 32:
        return _ONE >> power
    half = _x_to_the(power // 2)
    return _product(_product(half, half), _ONE >> power % 2)
