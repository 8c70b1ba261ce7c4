"""Find and remove what dead processes left unfinished."""

import os
import re
from contextlib import suppress

from ooc.blocks.io import durable
from ooc.blocks.transactions import commit
from ooc.blocks.transactions.locks import LOCK, LockedFolder

SCRATCH_PREFIX = ".ooc-scratch-"
# In a folder that a checkpoint depends on, this file holds the checkpoint's path.
CHECKPOINT_POINTER = "checkpoint-path"
_OURS = re.compile(
    rf"\..+{re.escape(commit.WORK_SUFFIX)}|{re.escape(SCRATCH_PREFIX)}[0-9a-f]{{32}}", re.DOTALL
)


def clean(folder: str | os.PathLike[str]) -> int:
    """Remove the unfinished stores and the spills in `folder` and below, and return the bytes freed.

    Finished arrays and the work of running processes stay. What is removed can no longer be resumed.

    Args:
        folder: A local folder that holds targets, or that was given as `scratch`.

    Example:
        >>> _ = ooc.arange(10).store("x.zarr")
        >>> ooc.clean(".")
        0
    """
    if "://" in os.fspath(folder):
        raise ValueError(
            f"{folder!r} is a URL, and clean takes a local folder. Store there again to tidy it."
        )
    root = os.path.realpath(os.path.expanduser(folder))
    if not os.path.isdir(root):
        kind = NotADirectoryError if os.path.exists(root) else FileNotFoundError
        raise kind(f"{os.fspath(folder)!r} is not a folder. Pass the one that holds the targets or spills.")
    freed = 0
    for parent, folders, files in os.walk(root):
        for name in filter(_OURS.fullmatch, folders):
            with suppress(BlockingIOError, NotADirectoryError, FileNotFoundError):
                freed += _remove_abandoned(os.path.join(parent, name), keep_resumable=False)
        # An array's folder "c" holds only chunks, perhaps millions, so the walk stays out of it.
        chunks = "c" if "zarr.json" in files and not os.path.exists(f"{parent}/c/zarr.json") else None
        folders[:] = [name for name in folders if not _OURS.fullmatch(name) and name != chunks]
    return freed


def sweep(folder: str) -> None:
    """Remove from `folder` the leftovers that no rerun could use."""
    with suppress(OSError):
        for name in filter(_OURS.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                _remove_abandoned(os.path.join(folder, name), keep_resumable=True)


def _is_resumable(path: str) -> bool:
    try:
        with open(os.path.join(path, CHECKPOINT_POINTER), "rb") as pointer:
            return os.path.isfile(pointer.read(8192))
    except FileNotFoundError:
        return False


def _remove_abandoned(path: str, keep_resumable: bool) -> int:
    # The lock is the first file to come and the last to go, so other contents without it are not ours.
    # An empty folder goes without being locked, since a full disk could not take the lock's file.
    if LOCK not in os.listdir(path):
        durable.remove_if_empty([path])
        return 0
    lock = os.path.join(path, LOCK)
    lock_size = sum(status.st_size for status in durable.file_stats(lock))
    folder = LockedFolder(path, path, tidying=True)
    try:
        commit.restore(path)
        if keep_resumable and _is_resumable(path):
            return 0
        size = sum(status.st_size for status in durable.file_stats(path))
        # Taking the lock wrote to it.
        size += lock_size - os.path.getsize(lock)
        folder.empty()
        folder.remove()
        return size
    finally:
        folder.release()
