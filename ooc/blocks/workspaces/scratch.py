"""Spills of a job that cannot resume, which last as long as something can read them."""

import os
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.zarr.bucket_sink import BucketSink
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.formats.zarr.local_sink import ZarrSink
from ooc.blocks.io import durable, space
from ooc.blocks.io.remote import is_url
from ooc.blocks.reader import Reader
from ooc.blocks.sink import Sink
from ooc.blocks.transactions.bucket_target import writable
from ooc.blocks.transactions.locks import LockedFolder
from ooc.blocks.workspaces import cleaning
from ooc.blocks.workspaces.base import Workspace, temporary_file_in


class _Lifetime:
    """Calls `end` when it is collected or at exit, but never in a forked child.

    It refers to the lifetime that it lies `within`, so a folder outlasts the spills inside it.
    """

    def __init__(self, path: str, end: Callable[[], None], within: "_Lifetime | None" = None) -> None:
        self.path, self._within, pid = path, within, os.getpid()

        def end_in_owner() -> None:
            if os.getpid() == pid:
                with suppress(OSError):
                    end()

        self._end = weakref.finalize(self, end_in_owner)

    def end(self) -> None:
        self._end()
        self._within = None


# One locked folder serves all of a process's jobs, so that persisted arrays need no descriptor each.
_process_folders: "weakref.WeakValueDictionary[tuple[int, str], _Lifetime]" = weakref.WeakValueDictionary()
_making_folder = threading.Lock()


def _process_folder(root: str) -> _Lifetime:
    with _making_folder:
        lifetime = _process_folders.get((os.getpid(), root))
        if lifetime is None or not os.path.isdir(lifetime.path):
            durable.make_folders(root)
            path = os.path.join(root, cleaning.SCRATCH_PREFIX + uuid.uuid4().hex)
            lifetime = _process_folders[os.getpid(), root] = _Lifetime(
                path, LockedFolder(path, path, mode=0o700).remove
            )
        return lifetime


class _SpillSink(Sink):
    """A sink whose readers keep its files. A pickled copy is the bare sink, and owns nothing."""

    def __init__(self, sink: Sink, lifetime: _Lifetime) -> None:
        self._sink, self._lifetime = sink, lifetime
        self.shape, self.dtype, self.chunk = sink.shape, sink.dtype, sink.chunk

    def __reduce__(self) -> tuple:
        return _same, (self._sink,)

    def write(self, origin: Shape, block: np.ndarray) -> None:
        self._sink.write(origin, block)

    def paths(self) -> tuple[str, ...]:
        return self._sink.paths()

    def reader(self) -> Reader:
        reader = self._sink.reader()
        # The finalizer does nothing, but refers to the lifetime until the reader is collected. An
        # attribute would do that too, but would be pickled with the reader.
        weakref.finalize(reader, _same, self._lifetime)
        return reader


def _same(value: Any) -> Any:
    return value


def checked_scratch(folder: str, storage_options: Mapping[str, Any] | None) -> str:
    """The URL or real path of `scratch=`, which need not exist yet."""
    if is_url(folder):
        return writable(folder, storage_options).url
    path = os.path.realpath(os.path.expanduser(folder))
    if os.path.exists(path) and not os.path.isdir(path):
        raise NotADirectoryError(f"scratch={folder!r} is a file. Pass a folder.")
    return path


class Scratch(Workspace):
    """Spills in `folder`, or in a temporary folder that is on a disk. Nothing is made until the first."""

    def __init__(self, folder: str | None, storage_options: Mapping[str, Any] | None = None) -> None:
        self._folder = None if folder is None else checked_scratch(folder, storage_options)
        self._remote = writable(folder, storage_options) if folder and is_url(folder) else None
        self._lifetimes: dict[str, _Lifetime] = {}
        self._released: weakref.WeakSet[_Lifetime] = weakref.WeakSet()
        if self._folder is not None and self._remote is None:
            cleaning.sweep(self._folder)

    @property
    def folder(self) -> str:
        if self._folder is None:
            self._folder = space.default_scratch()
            cleaning.sweep(self._folder)
        return self._folder

    def require(self, size: int, files: int) -> None:
        """Raise ENOSPC, with the amounts, if spills of this size cannot fit."""
        if size and self._remote is None:
            space.require_space([space.Need(self.folder, "spills", size, files)])

    def spill(self, name: str, shape: Shape, dtype: np.dtype, chunks: Shape) -> Sink:
        encoding = Encoding(tuple(map(int, shape)), dtype, tuple(map(int, chunks)))
        if self._remote is not None:
            remote = self._remote.child(cleaning.SCRATCH_PREFIX + uuid.uuid4().hex)
            lifetime = _Lifetime(remote.url, lambda: remote.delete(entry.key for entry in remote.list()))
            self._lifetimes[name] = lifetime
            return _SpillSink(BucketSink(remote, encoding), lifetime)
        shared = _process_folder(self.folder)
        path = os.path.join(shared.path, uuid.uuid4().hex)
        lifetime = self._lifetimes[name] = _Lifetime(path, lambda: durable.remove(path), shared)
        sink = ZarrSink(path, encoding, side=path, lasting=False)
        sink.create()
        return _SpillSink(sink, lifetime)

    def temporary_file(self) -> IO[bytes]:
        return temporary_file_in(self.folder if self._remote is None else space.default_scratch())

    def drop(self, name: str) -> None:
        if lifetime := self._lifetimes.pop(name, None):
            lifetime.end()

    def release(self, name: str) -> None:
        """Let the spill go with its sink and its last reader, unless `close` comes first."""
        self._released.add(self._lifetimes.pop(name))

    def close(self) -> None:
        """Remove every spill now, whether or not it has readers."""
        for lifetime in list(self._released):
            lifetime.end()
        for name in list(self._lifetimes):
            self.drop(name)
