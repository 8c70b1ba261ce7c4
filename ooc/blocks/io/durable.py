"""File-system steps that must happen entirely or not at all, or must outlast a power cut."""

import ctypes
import errno
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ooc.blocks.io import optional_calls
from ooc.blocks.io.optional_calls import LIBC

_AT_FDCWD = -100
# RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS.
_EXCHANGE = 2
_SYNC_FILE_RANGE_WRITE = 2
_THREADS, _WORTH_THREADS = 16, 16

T = TypeVar("T")


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """A descriptor. Errors on it name the file, which the system's own do not."""
    descriptor = os.open(path, flags, 0o666)
    try:
        try:
            yield descriptor
        finally:
            # NFS may report a full disk only now.
            os.close(descriptor)
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = path
        raise


@contextmanager
def explaining_no_space(path: str, explanation: str) -> Iterator[None]:
    """Make an error for lack of space name `path`, and say what became of the data and what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, f"{os.strerror(error.errno)} for {path!r}. {explanation}") from None


def write_at(descriptor: int, data: Any, offset: int) -> int:
    """Write all of a buffer of bytes, and return the offset of its end."""
    view = memoryview(data)
    while view:
        # At a size limit the system writes a part and raises only on the next call.
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count
    return offset


def start_writeback(descriptor: int, offset: int = 0, count: int = 0) -> None:
    """Ask the disk to begin on a range (by default, all), so that a later sync has little to wait for."""
    if hasattr(LIBC, "sync_file_range"):
        span = ctypes.c_int64(offset), ctypes.c_int64(count)
        LIBC.sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


def sync_path(path: str) -> None:
    """Make a file's bytes, or a folder's entries, durable."""
    try:
        with opened(path, os.O_RDONLY) as descriptor:
            optional_calls.sync(descriptor)
    except OSError as error:
        # A folder may be writable but not readable, and some systems sync only what is open for writing,
        # which a folder never is. Its entries then become durable in the system's own time.
        if error.errno not in (errno.EACCES, errno.EBADF) or not os.path.isdir(path):
            raise


def sync_paths(paths: Sequence[str]) -> None:
    side_by_side(sync_path, paths)


def side_by_side(step: Callable[[T], object], items: Sequence[T]) -> None:
    """Take a step that waits for the disk on each item. Requests that wait together share that time."""

    def take_steps(share: Sequence[T]) -> None:
        for item in share:
            step(item)

    if len(items) < _WORTH_THREADS:
        return take_steps(items)
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="ooc-disk") as pool:
        list(pool.map(take_steps, [items[i::_THREADS] for i in range(_THREADS)]))


def write_file(path: str, *pieces: Any) -> None:
    """Create or empty a file and fill it, without waiting for the disk."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        offset = 0
        for piece in pieces:
            offset = write_at(descriptor, piece, offset)
        start_writeback(descriptor)


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. False, with nothing changed, where the file system cannot."""
    a, b = os.fsencode(first), os.fsencode(second)
    if hasattr(LIBC, "renamex_np"):
        failed = LIBC.renamex_np(a, b, _EXCHANGE)
    elif hasattr(LIBC, "renameat2"):
        failed = LIBC.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE)
    else:
        return False
    # If EPERM meant a real lack of rights, the plain renames that the caller tries next will say so.
    if failed and (code := ctypes.get_errno()) not in optional_calls.REFUSED:
        raise OSError(code, os.strerror(code), second)
    return not failed


def remove(path: str) -> None:
    """Delete a file, link or folder, if it exists."""
    with suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            _thin_out(path)
            shutil.rmtree(path)
        else:
            os.unlink(path)


def _thin_out(path: str) -> None:
    """Empty the crowded folders under `path`. On a disk that discards freed blocks, each removal waits."""
    # The caller removes what is left, and reports any error. No thread can start while Python exits.
    with suppress(AttributeError, OSError, RuntimeError):
        for _, folders, files, descriptor in os.fwalk(path):
            if len(folders) + len(files) >= _WORTH_THREADS:
                side_by_side(functools.partial(_remove_in, descriptor), [*folders, *files])
                folders.clear()


def _remove_in(folder: int, name: str) -> None:
    if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
        shutil.rmtree(name, dir_fd=folder)
    else:
        os.unlink(name, dir_fd=folder)


def make_folders(path: str) -> list[str]:
    """Create an absolute `path` with its parents, and return those that were missing, deepest first."""
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(folder)
    return missing


def remove_if_empty(folders: list[str]) -> None:
    for folder in folders:
        with suppress(OSError):
            os.rmdir(folder)


def file_stats(path: str) -> Iterator[os.stat_result]:
    """The status of every file at or under `path`. Links are not followed."""
    with suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            yield os.lstat(path)
            return
        with os.scandir(path) as entries:
            for entry in entries:
                yield from file_stats(entry.path)
