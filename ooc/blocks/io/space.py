"""Whether a job's files will fit, and which folders are really on a disk."""

import errno
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace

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
            size, files = size - min(status.st_size, status.st_blocks * 512), files - 1
        return replace(self, size=max(size, 0), files=max(files, 0))


def _existing(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.exists(path):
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
        disk = os.statvfs(_existing(folder))
        # A file takes one block at least. Network file systems report their transfer size as the block.
        sizes = [max(need.size, need.files * min(disk.f_frsize, 4096)) for need in shared]
        files, free = sum(need.files for need in shared), disk.f_bavail * disk.f_frsize
        # A total of zero means that the file system does not count them.
        if disk.f_blocks and sum(sizes) > free:
            parts = ", ".join(
                f"{format_bytes(n)} for {x.purpose}" for n, x in zip(sizes, shared, strict=True)
            )
            raise OSError(
                errno.ENOSPC,
                f"The job needs {format_bytes(sum(sizes))} of disk space ({parts}), but only "
                f"{format_bytes(free)} is free in {folder!r}. Free some space (ooc.clean removes unfinished "
                "work), or choose another disk for the target or for scratch=.",
            )
        if disk.f_files and files > disk.f_favail:
            raise OSError(
                errno.ENOSPC,
                f"The job needs {files:,} files, but the disk of {folder!r} has space for only "
                f"{disk.f_favail:,} more. Pass larger chunks= or shards=, or choose another disk.",
            )


def is_in_memory(folder: str) -> bool:
    """Whether files in `folder` take up RAM."""
    path = _existing(folder)
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    while path not in kinds and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return kinds.get(path) in ("tmpfs", "ramfs", "devtmpfs")


def default_scratch() -> str:
    """The first of the usual temporary folders that is writable and on a disk."""
    candidates = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.curdir]
    for folder in candidates:
        if os.access(folder, os.W_OK | os.X_OK) and not is_in_memory(folder):
            return os.path.realpath(folder)
    raise OSError(
        f"The job must spill to disk, but each of {', '.join(candidates)} is read-only or kept in RAM. "
        "Pass scratch= with a folder to use, or a larger memory=."
    )
