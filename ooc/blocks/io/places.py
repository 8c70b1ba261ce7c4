"""Where bytes lie, so that each format reads local files, URLs and members of archives alike."""

import contextlib
import hashlib
import io
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np

from ooc.blocks.io import optional_calls
from ooc.blocks.io.remote import AccessDeniedError, Entry, Remote, UnsupportedRequestError, is_url
from ooc.blocks.io.uncached import read_uncached
from ooc.errors import CorruptDataError

# A request to an object store mostly waits, for some 30 ms, so this many are sent side by side.
REQUESTS_AT_ONCE = 16
# The most buffers that Linux and macOS take in one call of `preadv`.
_IOV_MAX = 1024
# macOS refuses a read of 2 GiB or more, where Linux makes a shorter one.
_LONGEST_READ = 2**30


class HiddenError(PermissionError, FileNotFoundError):
    """A file that was looked for is absent or forbidden, and the server does not say which.

    Code that tries several names, as for a Zarr store's metadata, takes it as absence and goes on. Reading
    data never raises it, so a forbidden chunk cannot pass for an absent one and become the fill value.
    """


class Version(NamedTuple):
    size: int
    # Changes when the file is written or replaced.
    tag: str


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


class Place(ABC):
    """The address of a file or a folder. It pickles, and keeps nothing open."""

    # An absolute path or a URL.
    address: str
    # The seconds that a read waits for its first byte.
    latency = 0.0

    @property
    def name(self) -> str:
        return repr(self.address)

    @abstractmethod
    def child(self, key: str) -> "Place": ...

    @abstractmethod
    def parent(self) -> "Place": ...

    @abstractmethod
    def open(self) -> Blob:
        """FileNotFoundError, now or at the first read, if the file is absent."""

    @abstractmethod
    def version(self) -> Version:
        """FileNotFoundError if the file is absent, so this is also the way to look for one."""

    @abstractmethod
    def folders(self) -> Sequence[str] | None:
        """The folders directly inside; None where there are no listings."""

    @abstractmethod
    def stamps(self, *, folder: bool) -> Iterator[str] | None:
        """A line for this file, or for each below this folder, that changes with it; None if unknown."""

    def announce(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Hint that these files below will be read next."""

    def paths(self) -> tuple[str, ...]:
        return ()

    def fingerprint(self, meaning: object, *, folder: bool = False) -> str | None:
        """A digest of the files' stamps and of the `meaning` given to their bytes."""
        stamps = self.stamps(folder=folder)
        if stamps is None:
            return None
        # A sum does not depend on the order of the listing, so the stamps need not be kept and sorted.
        total = sum(int.from_bytes(hashlib.sha256(os.fsencode(stamp)).digest()) for stamp in stamps)
        return hashlib.sha256(ascii((meaning, total)).encode()).hexdigest()


def place_of(location: str | os.PathLike[str] | Remote, options: Mapping[str, Any] | None = None) -> Place:
    if isinstance(location, Remote):
        return RemotePlace(location)
    path = os.fsdecode(location)
    if is_url(path):
        return RemotePlace(Remote(path, options))
    path = os.path.expanduser(path.removeprefix("file://"))
    # `abspath` would cancel "link/..", which the system resolves otherwise.
    return LocalPlace(os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path))


def changed_error(name: str, *, gone: bool = False, advice: str = "") -> OSError:
    if gone:
        return FileNotFoundError(
            f"{name} was moved or deleted after it was opened, so this array is stale. {advice}".strip()
        )
    return OSError(
        f"{name} was replaced or changed after it was opened, so this array is stale. "
        + (advice or "Open it again, or use the array that `store` returned.")
    )


def check_unchanged(place: Place, version: Version) -> None:
    try:
        current = place.version()
    except FileNotFoundError:
        raise changed_error(place.name, gone=True) from None
    if current != version:
        raise changed_error(place.name) from None


class LocalBlob(Blob):
    def __init__(self, path: str) -> None:
        self.name, self.fd = repr(path), os.open(path, optional_calls.READ_FLAGS)

    @property
    def size(self) -> int:
        return optional_calls.length(self.fd)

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


class LocalPlace(Place):
    def __init__(self, path: str) -> None:
        self.address = path

    def child(self, key: str) -> "LocalPlace":
        return LocalPlace(f"{self.address}/{key}")

    def parent(self) -> "LocalPlace":
        return LocalPlace(os.path.dirname(self.address))

    def open(self) -> LocalBlob:
        return LocalBlob(self.address)

    def version(self) -> Version:
        status = os.stat(self.address)
        return Version(status.st_size, f"{status.st_ino}:{status.st_mtime_ns}")

    def folders(self) -> list[str]:
        with os.scandir(self.address) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    def stamps(self, *, folder: bool) -> Iterator[str]:
        if not folder:
            yield _stamp("", os.stat(self.address))
            return
        pending = [self.address]
        while pending:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if entry.is_dir():
                        pending.append(entry.path)
                        continue
                    with contextlib.suppress(FileNotFoundError):
                        yield _stamp(entry.path[len(self.address) :], entry.stat())

    def announce(self, keys: Iterable[str]) -> None:
        if hasattr(os, "posix_fadvise"):
            for key in keys:
                with contextlib.suppress(OSError), LocalBlob(f"{self.address}/{key}") as blob:
                    optional_calls.announce(blob.fd, 0, 0)

    def paths(self) -> tuple[str, ...]:
        return (self.address,)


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


class RemotePlace(Place):
    latency = 0.03

    def __init__(self, remote: Remote, found: set[str] | None = None) -> None:
        self.remote, self.address = remote, remote.url
        # The addresses that `version` has found, from this place or its relatives. A later refusal of one
        # of them means that access has ended, and must not pass for absence.
        self._found = set() if found is None else found

    def child(self, key: str) -> "RemotePlace":
        return RemotePlace(self.remote.child(key), self._found)

    def parent(self) -> "RemotePlace":
        return RemotePlace(self.remote.parent(), self._found)

    def open(self) -> RemoteBlob:
        if self.address.rpartition("/")[2].startswith(".") and self.address not in self._found:
            # Such a file, as Zarr's .zattrs, is optional metadata and never a chunk. To open it is to look
            # for it.
            self._head()
        return RemoteBlob(self.remote)

    def version(self) -> Version:
        entry = self._head()
        return Version(entry.size, f"{self.remote.identity}:{entry.etag}")

    def _head(self) -> Entry:
        try:
            entry = self.remote.head()
        except AccessDeniedError as error:
            if self.address in self._found:
                raise
            raise HiddenError(str(error)) from None
        self._found.add(self.address)
        return entry

    def folders(self) -> Sequence[str] | None:
        with contextlib.suppress(PermissionError, UnsupportedRequestError):
            return self.remote.folders() if self.remote.listable else None
        return None

    def stamps(self, *, folder: bool) -> Iterator[str] | None:
        if not folder:
            entry = self._head()
            # A weak etag may stay the same when the bytes change.
            reliable = entry.etag and not entry.etag.startswith("W/")
            return iter([repr((self.address, self.remote.identity, entry))]) if reliable else None
        if self.remote.listable:
            with contextlib.suppress(PermissionError, UnsupportedRequestError):
                entries = self.remote.list()
                # The first entry is fetched here, to learn whether listing is allowed.
                return map(repr, itertools.chain(list(itertools.islice(entries, 1)), entries))
        return None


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


def _stamp(name: str, status: os.stat_result) -> str:
    return f"{name}:{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
