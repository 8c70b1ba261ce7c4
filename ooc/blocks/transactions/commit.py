"""Move a finished result into place in one step, and mend a move that was cut in two.

A result for `folder/name` is built as `folder/.name.ooc-work/new/data`.
"""

import hashlib
import os
import time
from contextlib import suppress

from ooc.blocks.io import durable
from ooc.blocks.transactions.locks import LockedFolder

WORK_SUFFIX = ".ooc-work"
STAGED = os.path.join("new", "data")
# Where exchanging is impossible, the previous version waits here, under its own name, between two renames.
_DISPLACED = "old"
# File systems allow names of 255 bytes, and the work folder's is longer than the target's.
_LONGEST_NAME = 200
# How long a reader waits for a living writer to make the second rename.
_RENAME_SECONDS = 5


def work_folder(target: str) -> str:
    """The folder for unfinished work on `target`, which is a real path."""
    parent, name = os.path.split(target)
    if len(encoded := os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(encoded).hexdigest()
    return os.path.join(parent, f".{name}{WORK_SUFFIX}")


def publish(target: str) -> None:
    """Make the staged result, already synced, the target. The caller has locked the work folder."""
    work = work_folder(target)
    staged = os.path.join(work, STAGED)
    if not os.path.lexists(target) or (os.path.isfile(target) and os.path.isfile(staged)):
        os.rename(staged, target)
    elif not durable.exchange(staged, target):
        displaced = os.path.join(work, _DISPLACED)
        os.mkdir(displaced)
        for folder in (os.path.dirname(staged), work):
            durable.sync_path(folder)
        try:
            os.rename(target, os.path.join(displaced, os.path.basename(target)))
            os.rename(staged, target)
        except BaseException:
            restore(work)
            raise
    durable.sync_path(os.path.dirname(target))


def restore(work: str) -> None:
    """Undo the first of two renames if the second never came. The caller has locked `work`."""
    displaced = os.path.join(work, _DISPLACED)
    if not os.path.isdir(displaced):
        return
    # Once the staged result has left, the displaced one is rubbish, and may be half deleted.
    if os.path.lexists(os.path.join(work, STAGED)):
        for name in os.listdir(displaced):
            target = os.path.join(os.path.dirname(work), name)
            if work_folder(target) == work and not os.path.lexists(target):
                os.rename(os.path.join(displaced, name), target)
                durable.sync_path(os.path.dirname(target))
    durable.remove(displaced)


def recover(path: str | os.PathLike[str]) -> None:
    """Bring back `path`, or the group it lies in, if an overwrite died between its two renames."""
    if os.path.exists(path):
        return
    target = os.path.realpath(path)
    while not os.path.lexists(os.path.dirname(target)):
        target = os.path.dirname(target)
    work = work_folder(target)
    displaced = os.path.join(work, _DISPLACED, os.path.basename(target))
    deadline = time.monotonic() + _RENAME_SECONDS
    while os.path.lexists(displaced) and not os.path.lexists(target) and time.monotonic() < deadline:
        # If the folder is locked, its writer lives and is about to rename.
        with suppress(BlockingIOError):
            folder = LockedFolder(work, target, tidying=True)
            try:
                return restore(work)
            finally:
                folder.release()
        time.sleep(0.005)
