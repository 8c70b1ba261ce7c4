"""Whether a job's files will fit, and which folders are really on a disk."""

import errno
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil

from ooc.blocks.io.durable import file_stats
from ooc.units import format_bytes


@dataclass(frozen=True)
class Need:
    folder: str
    # How the error calls it, such as "spills".
    purpose: str
    size: int
    files: int

    def less(self, written: Iterable[str]) -> "Need":
        """What remains, given the files already at or under the paths `written`."""
        size, files = self.size, self.files
        for status in (status for path in written for status in file_stats(path)):
            # A sparse file has yet to get the rest of its blocks. Some file systems count none at all.
            size -= min(status.st_size, status.st_blocks * 512 or status.st_size)
            files -= 1
        return replace(self, size=max(size, 0), files=max(files, 0))


class FreeSpace(NamedTuple):
    """What a file system has left. None stands for what it does not count."""

    size: int | None = None
    files: int | None = None
    # The least that a file takes.
    block: int = 0


def free_space(path: str) -> FreeSpace:
    try:
        disk = os.statvfs(path)
    except (AttributeError, OSError):
        return FreeSpace()
    # One that does not count gives a total of 0, or -1 free, or more free than the total. Some give no
    # free files, and if that is true, creating the job's lock will say so at once.
    counts_blocks = disk.f_frsize > 0 and disk.f_blocks > 0 and 0 <= disk.f_bavail <= disk.f_blocks
    counts_files = 0 < disk.f_favail <= disk.f_files
    return FreeSpace(
        disk.f_bavail * disk.f_frsize if counts_blocks else None,
        disk.f_favail if counts_files else None,
        # Network file systems report their transfer size as the block.
        min(disk.f_frsize, 4096),
    )


def _existing(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def require_space(needs: Iterable[Need]) -> None:
    """Raise ENOSPC, with the amounts, unless each file system has room for all that is to go there."""
    by_device: dict[int, list[Need]] = {}
    for need in needs:
        if need.size > 0:
            by_device.setdefault(os.stat(_existing(need.folder)).st_dev, []).append(need)
    for shared in by_device.values():
        folder = shared[0].folder
        free = free_space(_existing(folder))
        sizes = [max(need.size, need.files * free.block) for need in shared]
        files = sum(need.files for need in shared)
        if free.size is not None and sum(sizes) > free.size:
            parts = ", ".join(
                f"{format_bytes(n)} for {x.purpose}" for n, x in zip(sizes, shared, strict=True)
            )
            raise OSError(
                errno.ENOSPC,
                f"The job needs {format_bytes(sum(sizes))} of disk space ({parts}), but only "
                f"{format_bytes(free.size)} is free in {folder!r}. Free some space (ooc.clean removes "
                "unfinished work), or choose another disk for the target or for scratch=.",
            )
        if free.files is not None and files > free.files:
            raise OSError(
                errno.ENOSPC,
                f"The job needs {files:,} files, but the disk of {folder!r} has space for only "
                f"{free.files:,} more. Pass larger chunks= or shards=, or choose another disk.",
            )


def is_in_memory(folder: str) -> bool:
    """Whether files in `folder` take up RAM."""
    path = _existing(folder)
    try:
        kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    except (OSError, psutil.Error):
        # A sandbox may hide the list of mounts.
        return False
    while path not in kinds and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return kinds.get(path) in ("tmpfs", "ramfs", "devtmpfs")


def default_scratch() -> str:
    """The first of the usual temporary folders that is writable and on a disk."""
    candidates = ["/var/tmp", os.path.expanduser("~/.cache"), os.curdir]
    # It raises if it can write in none of the folders that it knows.
    with suppress(FileNotFoundError):
        candidates.insert(0, tempfile.gettempdir())
    for folder in candidates:
        if os.access(folder, os.W_OK | os.X_OK) and not is_in_memory(folder):
            return os.path.realpath(folder)
    raise OSError(
        f"The job must spill to disk, but each of {', '.join(candidates)} is read-only or kept in RAM. "
        "Pass scratch= with a folder to use, or a larger memory=."
    )
