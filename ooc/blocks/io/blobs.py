"""Read bytes from an open file or object, at any offset and straight into an array."""

import contextlib
import io
import os
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from ooc.blocks.io import optional_calls
from ooc.blocks.io.remote import Remote
from ooc.blocks.io.uncached import read_rows_uncached, read_uncached
from ooc.errors import CorruptDataError

# A request to an object store mostly waits, for some 30 ms, so this many are sent side by side.
REQUESTS_AT_ONCE = 16
# The most buffers that Linux and macOS take in one call of `preadv`.
_IOV_MAX = 1024
# macOS refuses a read of 2 GiB or more, where Linux makes a shorter one.
_LONGEST_READ = 2**30


class Blob(ABC):
    """An open file. Buffers are C-contiguous arrays of any dtype."""

    name: str
    # Two stretches less than a page apart are read as one: the system fetches whole pages in any case.
    max_gap = 4095
    # Whether `read_all` has undone a compression that the file's server named.
    decompressed = False

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_some(self, offset: int, out: np.ndarray) -> int:
        """Fill as much of `out` as the file has; returns the number of bytes."""

    def read_into(self, offset: int, out: np.ndarray) -> None:
        if self.read_some(offset, out) < out.nbytes:
            raise CorruptDataError(
                f"{self.name} is truncated: it has {self.size} bytes, and needs {offset + out.nbytes}."
            )

    def read_rows(self, offset: int, stride: int, rows: np.ndarray) -> None:
        """Fill each contiguous `rows[i]` from `offset + i * stride`."""
        for index in range(len(rows)):
            self.read_into(offset + index * stride, rows[index : index + 1])

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes."""
        buffer = np.empty(count, np.uint8)
        return buffer[: self.read_some(offset, buffer)].tobytes()

    def read_all(self, limit: int) -> np.ndarray:
        """The whole file as uint8, which only damage can have made longer than `limit`."""
        self._refuse_over(limit)
        buffer = np.empty(self.size, np.uint8)
        self.read_into(0, buffer)
        return buffer

    def stamp(self) -> tuple | None:
        """Changes when the file is written or replaced. None if it would take a request to tell."""
        return None

    def verify(self) -> None:  # noqa: B027
        """Check the checksum of the whole file, if its container keeps one."""

    def _refuse_over(self, limit: int) -> None:
        if self.size > limit:
            raise CorruptDataError(f"{self.name} has {self.size} bytes, where {limit} at most are possible.")

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalBlob(Blob):
    def __init__(self, path: str) -> None:
        self.name, self.fd = repr(path), os.open(path, optional_calls.READ_FLAGS)

    @property
    def size(self) -> int:
        return optional_calls.length(self.fd)

    def stamp(self) -> tuple:
        status = os.fstat(self.fd)
        return self.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read_some(self, offset: int, out: np.ndarray) -> int:
        view = _bytes_of(out)
        if not (direct := read_uncached(self.fd, offset, view)):
            return self._read_through_cache(offset, view)
        self._read_through_cache(offset, view[: direct.start])
        return direct.stop + self._read_through_cache(offset + direct.stop, view[direct.stop :])

    def _read_through_cache(self, offset: int, view: np.ndarray) -> int:
        done = 0
        while done < len(view) and (
            count := optional_calls.read_some(self.fd, view[done : done + _LONGEST_READ], offset + done)
        ):
            done += count
        return done

    def read_rows(self, offset: int, stride: int, rows: np.ndarray) -> None:
        if hasattr(os, "preadv") and rows.nbytes // len(rows) <= _LONGEST_READ:
            try:
                return self._read_rows_in_place(offset, stride, rows.reshape(len(rows), -1).view(np.uint8))
            except OSError as error:
                if error.errno not in optional_calls.REFUSED:
                    raise
        super().read_rows(offset, stride, rows)

    def _read_rows_in_place(self, offset: int, stride: int, row_bytes: np.ndarray) -> None:
        length, fd = row_bytes.shape[1], self.fd
        if stride == length:
            count = min(_IOV_MAX, _LONGEST_READ // max(length, 1))
            for first in range(0, len(row_bytes), count):
                batch = row_bytes[first : first + count]
                if os.preadv(fd, list(batch), offset + first * stride) < batch.nbytes:
                    super().read_rows(offset + first * stride, stride, batch)
            return
        if read_rows_uncached(fd, offset, stride, row_bytes):
            return
        starts = range(offset, offset + len(row_bytes) * stride, stride)
        cached = self._read_cached(starts, row_bytes)
        starts, row_bytes = starts[cached:], row_bytes[cached:]
        # From a cold cache, each row would otherwise wait for the disk in turn.
        for start in starts if len(starts) > 1 else ():
            optional_calls.announce(fd, start, length)
        for start, row in zip(starts, row_bytes, strict=True):
            if os.preadv(fd, [row], start) < length:
                self.read_into(start, row)

    def _read_cached(self, starts: range, row_bytes: np.ndarray) -> int:
        """Read rows up to the first that is not in the page cache; returns how many."""
        count, length = 0, row_bytes.shape[1]
        # With this flag a read fails where it would wait for the disk. It also fails if Python, the C library
        # or the file system lacks the flag.
        with contextlib.suppress(AttributeError, NotImplementedError, OSError):
            for start, row in zip(starts, row_bytes, strict=True):
                if os.preadv(self.fd, [row], start, os.RWF_NOWAIT) < length:
                    break
                count += 1
        return count

    def close(self) -> None:
        os.close(self.fd)


class RemoteBlob(Blob):
    # At about 100 MB/s, these bytes arrive in less time than the reply to another request would take.
    max_gap = 2**20

    def __init__(self, remote: Remote) -> None:
        self.name, self._remote = repr(remote.url), remote
        self._size: int | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self._remote.head().size
        return self._size

    def read_some(self, offset: int, out: np.ndarray) -> int:
        count, size = self._remote.read_into(offset, _bytes_of(out).data)
        self._size = self._size if size is None else size
        return count

    def read_rows(self, offset: int, stride: int, rows: np.ndarray) -> None:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            for first in range(0, len(rows), 256):
                batch = range(first, min(first + 256, len(rows)))
                list(pool.map(lambda i: self.read_into(offset + i * stride, rows[i : i + 1]), batch))

    def read_all(self, limit: int) -> np.ndarray:
        # Asking for the size first would take a second request. The buffer may be far too large, but
        # the system gives memory only to the pages that are written.
        buffer = np.empty(limit, np.uint8)
        download = self._remote.download(0, buffer.data)
        self._size, self.decompressed = download.size, download.decompressed
        self._refuse_over(limit)
        return buffer[: download.filled]


class BlobFile(io.RawIOBase):
    """A blob as a file object, for libraries that parse headers. Closing it leaves the blob open."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = self._blob.size if whence == os.SEEK_END else self._position if whence == os.SEEK_CUR else 0
        if start + offset < 0:
            raise OSError(f"{self._blob.name} is too short.")
        self._position = start + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self._blob.read_some(self._position, np.frombuffer(buffer, np.uint8))
        self._position += count
        return count


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
