"""The .npy file under a table: creating it, checking that it is still the same, and locking it."""

import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats import npy
from ooc.blocks.formats.npy_sink import NpySink
from ooc.blocks.io import durable, optional_calls, redo_log
from ooc.blocks.io.rows import RowFile
from ooc.blocks.reader import Reader
from ooc.blocks.transactions import commit
from ooc.blocks.transactions.locks import LOCK, LockedFolder


class WriteLock:
    """The right to change `path`, which `store` and `save` take too. It never outlives this object."""

    def __init__(self, path: str) -> None:
        self.folder = LockedFolder(commit.work_folder(path), path)
        self.release = weakref.finalize(self, _give_up, self.folder)
        if not self.folder.has_system_lock:
            # A reader could not tell a flush that is under way from a dead one, and would undo it.
            self.release()
            raise redo_log.no_locks(path)


def _give_up(folder: LockedFolder) -> None:
    # Anything else in the folder is an interrupted store, which may yet be resumed.
    with suppress(OSError):
        if os.listdir(folder.path) == [LOCK]:
            folder.remove()
    folder.release()


def create(path: str, shape: Shape, dtype: np.dtype) -> None:
    """Put a table of zeros at `path`, in one step."""
    optional_calls.require_posix(path)
    durable.make_folders(os.path.dirname(path))
    lock = WriteLock(path)
    work = lock.folder
    try:
        work.empty()
        staged = os.path.join(work.path, commit.STAGED)
        os.mkdir(os.path.dirname(staged))
        sink = NpySink(staged, shape, dtype, work.path)
        sink.create()
        # Some file systems find that they are full only now, and the old file must outlast that.
        durable.sync_paths(sink.finish())
        if os.path.exists(path):
            # Tables that were flushed together with the old file may need it to learn the outcome.
            with suppress(OSError):
                redo_log.recover(path)
        commit.publish(path)
    finally:
        work.remove()
        lock.release()


class TableFile:
    """An open table file and what its header says. `path` is a real path."""

    def __init__(self, path: str, writable: bool) -> None:
        self.path = path
        descriptor = os.open(path, optional_calls.READ_FLAGS | (os.O_RDWR if writable else 0))
        weakref.finalize(self, os.close, descriptor)
        with redo_log.settled(descriptor, path):
            self.dtype = npy.npy_reader(path).dtype
            header = npy.read_header(path)
        self.shape, self.stored_dtype = header.shape, header.dtype
        if not self.shape:
            raise ValueError(f"{path!r} holds a scalar, which has no rows. Read it with ooc.open.")
        if header.fortran_order and sum(side > 1 for side in self.shape) > 1:
            raise ValueError(
                f"{path!r} is in Fortran order, so its rows are scattered over the file. "
                "Rewrite it with ooc.open(path).store(path, overwrite=True)."
            )
        self.rows = RowFile(descriptor, header.offset, math.prod(self.shape[1:]) * self.dtype.itemsize, path)
        self.status = os.fstat(descriptor)
        self._header = optional_calls.read_bytes(descriptor, header.offset, 0)

    def check(self) -> None:
        # `numpy.save` rewrites a file in place, so the same inode may hold another shape.
        if (
            not os.path.samestat(self.status, os.stat(self.path))
            or optional_calls.read_bytes(self.rows.descriptor, len(self._header), 0) != self._header
        ):
            raise OSError(f"{self.path!r} was replaced while it was open as a table. Open it again.")

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Within this block no flush changes the file, and none is half applied."""
        self.check()
        with redo_log.settled(self.rows.descriptor, self.path):
            yield

    def reader(self) -> Reader:
        with self.settled():
            return npy.npy_reader(self.path)
