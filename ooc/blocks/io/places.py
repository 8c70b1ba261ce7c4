"""Where bytes lie, so that each format reads local files, URLs and members of archives alike."""

import contextlib
import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ooc.blocks.io import optional_calls
from ooc.blocks.io.blobs import Blob, LocalBlob, RemoteBlob
from ooc.blocks.io.remote import AccessDeniedError, Entry, Remote, UnsupportedRequestError, is_url


class HiddenError(PermissionError, FileNotFoundError):
    """A file that was looked for is absent or forbidden, and the server does not say which.

    Code that tries several names, as for a Zarr store's metadata, takes it as absence and goes on. Reading
    data never raises it, so a forbidden chunk cannot pass for an absent one and become the fill value.
    """


class Version(NamedTuple):
    size: int
    # Changes when the file is written or replaced.
    tag: str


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


def _stamp(name: str, status: os.stat_result) -> str:
    return f"{name}:{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
