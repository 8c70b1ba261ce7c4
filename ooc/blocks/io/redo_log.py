"""Change rows of several files in place, all or nothing, through a redo journal.

The journal is appended to the very file that it changes, and cut off once it has been applied. So it
follows the file through copies, renames and links, and goes when the file is replaced: there is no
such thing as a stale journal. `docs/jax-state.md` gives the format.

A committed flush cannot be undone, and the file cannot be read until it has been applied. So the disk
space that the rows will need is taken before the commit, while a full disk can still leave all as it was.
"""

import errno
import json
import os
import struct
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ooc.blocks.boxes import ceil_div
from ooc.blocks.io.durable import explaining_no_space, start_writeback, write_at
from ooc.blocks.io.optional_calls import lock, read_bytes, sync_in_order, unlock
from ooc.blocks.io.rows import RowFile, read_at
from ooc.blocks.io.space import free_space
from ooc.errors import CorruptDataError

_MAGIC = b"\x93ooc-redo"
_VERSION = 1
_FOOTER = struct.Struct("<9sB?5x16sQQQII")
# A footer that lies within one sector is written entirely or not at all.
_SECTOR = 512
_RECOVERY_PIECE = 2**18
_NOT_FLUSHED = (
    "Nothing was flushed: the file is as at its last flush, and the table still has its changes. "
    "Free some space, and flush again."
)
_IN_DOUBT = "The table still has its changes. Free some space, and flush again."
_NOT_APPLIED = (
    "Its last flush is safe in a journal at the end of the file, but must be applied before the file can "
    "be read. Free some space and open it again, or copy it to another disk and open the copy."
)


class _Footer(NamedTuple):
    magic: bytes
    version: int
    committed: bool
    flush_id: bytes
    # The length of the file without its journal, and the place of this footer.
    start: int
    place: int
    manifest_bytes: int
    manifest_crc: int
    records_crc: int


@dataclass(frozen=True)
class Change:
    """New values for `count` rows of `file`, whose name is its real path. A row's last value wins."""

    file: RowFile
    count: int
    batches: Iterable[tuple[np.ndarray, np.ndarray]]
    # How much of the journal to hold in memory at once.
    piece_bytes: int


def recover(path: str | os.PathLike[str]) -> None:
    """Finish or undo a flush of `path` that was interrupted, or wait for one that is under way.

    Costs one short read if there is none. A path that cannot be opened is left for the caller to report.
    """
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return
    while True:
        with open(path, "rb", buffering=0) as file:
            if _footer(file.fileno()) is None:
                return
            with _locked([file.fileno()], shared=True) as locked:
                footer = _footer(file.fileno())
                if footer is None:
                    return
                if not locked:
                    raise OSError(
                        errno.ENOLCK,
                        f"{os.fspath(path)!r} holds an unfinished flush, and without file locks there is no "
                        "telling whether its writer still runs. Wait for it, or open the file or a copy "
                        "on a POSIX system and a file system with flock.",
                    )
                peers = _peers(os.path.realpath(path), _manifest(file.fileno(), footer, os.fspath(path)))
        if _settle(os.path.realpath(path), footer.flush_id, peers):
            return


@contextmanager
def settled(descriptor: int, path: str) -> Iterator[None]:
    """Within this block no flush changes the open file, and none is half applied."""
    with _locked([descriptor], shared=True) as locked:
        changed = None if locked else os.fstat(descriptor).st_mtime_ns
        if _footer(descriptor) is None:
            yield
            # No table can be written where there are no locks, but another machine may have them.
            if not locked and os.fstat(descriptor).st_mtime_ns != changed:
                raise OSError(f"{path!r} changed while it was read, without file locks. Read it again.")
            return
    while True:
        recover(path)
        with _locked([descriptor], shared=True):
            footer = _footer(descriptor)
            if footer is not None and not os.path.samestat(os.fstat(descriptor), os.stat(path)):
                raise OSError(f"{path!r} was replaced while it was open. Open it again.")
            if footer is None or not (footer.committed or os.access(path, os.W_OK)):
                yield
                return


def commit(changes: Sequence[Change]) -> None:
    """Make every change durable, or none. If this raises, `recover` leaves all files old or all new."""
    flush_id = uuid.uuid4().bytes
    paths = [change.file.name for change in changes]
    for path in paths:
        recover(path)
    with ExitStack() as stack:
        # Descriptors of our own, since a forked child that shared one would keep its lock after a kill.
        descriptors = [stack.enter_context(open(path, "r+b", buffering=0)).fileno() for path in paths]
        if not stack.enter_context(_locked(descriptors)):
            raise no_locks(", ".join(paths))
        before = [os.fstat(descriptor) for descriptor in descriptors]
        if len({(status.st_dev, status.st_ino) for status in before}) < len(paths):
            raise ValueError(f"Two of {paths} are links to one file. Change it through one table.")
        for change, status in zip(changes, before, strict=True):
            if not os.path.samestat(status, os.fstat(change.file.descriptor)):
                raise OSError(
                    f"{change.file.name!r} was replaced while it was open, so nothing was flushed. "
                    "Open it again."
                )
        footers = []
        try:
            for descriptor, change, status in zip(descriptors, changes, before, strict=True):
                with explaining_no_space(change.file.name, _NOT_FLUSHED):
                    footers.append(footer := _append(descriptor, change, flush_id, paths))
                    _reserve(descriptor, footer, change.file.name, change.piece_bytes, status)
                    sync_in_order(descriptor)
        except BaseException:
            for descriptor, status in zip(descriptors, before, strict=True):
                os.ftruncate(descriptor, status.st_size)
                # No value has changed, so the lazy arrays that were opened earlier must not seem stale.
                with suppress(OSError):
                    os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
            raise
        # The first mark is the moment of commit. No row changes until every file has its own.
        for descriptor, footer, path in zip(descriptors, footers, paths, strict=True):
            with explaining_no_space(path, _IN_DOUBT):
                _mark(descriptor, footer)
        for descriptor, footer, change, status in zip(descriptors, footers, changes, before, strict=True):
            with explaining_no_space(change.file.name, _NOT_APPLIED):
                _apply(descriptor, footer, change.file.name, change.piece_bytes)
            _advance_time(descriptor, status)


def no_locks(path: str) -> OSError:
    return OSError(
        errno.ENOLCK,
        f"Changing {path!r} in place needs file locks (flock), which its file system lacks or refuses. "
        'Keep the table on a local disk, or only read it, with mode="r".',
    )


def _append(descriptor: int, change: Change, flush_id: bytes, paths: Sequence[str]) -> _Footer:
    file = change.file
    folder = os.path.dirname(file.name)
    peers = [[os.path.relpath(path, folder), path] for path in paths if path != file.name]
    facts = {"offset": file.offset, "row_bytes": file.row_bytes, "count": change.count, "peers": peers}
    manifest = json.dumps(facts).encode()
    record = _record(file.row_bytes)
    start = os.fstat(descriptor).st_size
    place = ceil_div(start + len(manifest) + change.count * record.itemsize, _SECTOR) * _SECTOR
    footer = _Footer(_MAGIC, _VERSION, False, flush_id, start, place, len(manifest), zlib.crc32(manifest), 0)
    # The footer goes first, so that whatever a kill leaves can be recognised and cut off.
    write_at(descriptor, _FOOTER.pack(*footer), place)
    write_at(descriptor, manifest, start)
    offset, crc = start + len(manifest), 0
    for rows, values in change.batches:
        records = np.empty(len(rows), record)
        records["row"], records["values"] = rows, values
        data = records.view(np.uint8).data
        write_at(descriptor, data, offset)
        offset, crc = offset + len(data), zlib.crc32(data, crc)
    footer = footer._replace(records_crc=crc)
    write_at(descriptor, _FOOTER.pack(*footer), place)
    return footer


def _reserve(descriptor: int, footer: _Footer, path: str, piece_bytes: int, status: os.stat_result) -> None:
    """Take the disk space that applying the journal will need. No row changes its value.

    Writing a row takes new blocks if it lies in a hole, as all do after mode="w+". It also does where
    blocks are shared with a copy or a snapshot, or are never overwritten, as on ZFS and Btrfs. No call
    reserves those, so on a disk that might not have enough, we try: the old values are written again.
    `status` is best taken before the journal, since XFS gives a growing file spare blocks that hide holes.
    """
    manifest = _manifest(descriptor, footer, path)
    file = RowFile(descriptor, manifest["offset"], manifest["row_bytes"], path)
    # At worst, each row has a block to itself at either end.
    most = min(manifest["count"] * (file.row_bytes + 2 * status.st_blksize), footer.start)
    free = free_space(path).size
    nearly_full = free is not None and free < most
    if nearly_full or status.st_blocks * 512 < status.st_size:
        for records in _pieces(descriptor, footer, path, piece_bytes):
            if nearly_full or not file.allocate(records["row"]):
                file.rewrite(records["row"])


def _mark(descriptor: int, footer: _Footer) -> None:
    write_at(descriptor, _FOOTER.pack(*footer._replace(committed=True)), footer.place)
    sync_in_order(descriptor)


def _apply(descriptor: int, footer: _Footer, path: str, piece_bytes: int) -> None:
    manifest = _manifest(descriptor, footer, path)
    file = RowFile(descriptor, manifest["offset"], manifest["row_bytes"], path)
    for records in _pieces(descriptor, footer, path, piece_bytes):
        # Writing part of a page that is not cached waits for the rest of it.
        file.announce(records["row"])
        file.write(records["row"], np.ascontiguousarray(records["values"]))
        start_writeback(descriptor)
    sync_in_order(descriptor)
    os.ftruncate(descriptor, footer.start)


def _advance_time(descriptor: int, before: os.stat_result) -> None:
    """Readers tell versions apart by the time of change, and the kernel's clock may not have ticked."""
    if os.fstat(descriptor).st_mtime_ns <= before.st_mtime_ns:
        with suppress(OSError):
            os.utime(descriptor, ns=(before.st_atime_ns, before.st_mtime_ns + 1000))


def _settle(path: str, flush_id: bytes, peers: Sequence[str]) -> bool:
    """Finish or undo one flush in all its files. False if `path` has moved on and needs another look."""
    with ExitStack() as stack:
        files = {}
        for name in (path, *peers):
            mode = "r+b" if os.access(name, os.W_OK) else "rb"
            files[name] = stack.enter_context(open(name, mode, buffering=0))
        stack.enter_context(_locked([file.fileno() for file in files.values()]))
        members = {
            name: footer
            for name, file in files.items()
            if (footer := _footer(file.fileno())) and footer.flush_id == flush_id
        }
        if path not in members:
            return False
        if not any(footer.committed for footer in members.values()):
            if files[path].writable():
                os.ftruncate(files[path].fileno(), members[path].start)
            return True
        unmarked = [name for name, footer in members.items() if not footer.committed]
        for name in (path, *unmarked):
            if not files[name].writable():
                raise PermissionError(
                    f"A flush of {name!r} was interrupted, and finishing it needs permission to write. "
                    "Open it once with that permission, or open a copy."
                )
        # This file may be the only one with the mark, and is about to lose its journal. The others would
        # then be undone, so they get the mark first.
        for name in unmarked:
            with explaining_no_space(name, _NOT_APPLIED):
                _mark(files[name].fileno(), members[name])
        descriptor, footer = files[path].fileno(), members[path]._replace(committed=True)
        crc = 0
        for records in _pieces(descriptor, footer, path, _RECOVERY_PIECE):
            crc = zlib.crc32(records.view(np.uint8).data, crc)
        if crc != footer.records_crc:
            raise _damaged(path)
        with explaining_no_space(path, _NOT_APPLIED):
            # Earlier releases committed without reserving, and a copy of the file may have holes again.
            _reserve(descriptor, footer, path, _RECOVERY_PIECE, os.fstat(descriptor))
            _apply(descriptor, footer, path, _RECOVERY_PIECE)
        return True


def _peers(path: str, manifest: dict[str, Any]) -> list[str]:
    """The other files of a flush: beside this one if they moved together, or else where they were."""
    peers = set()
    for places in manifest.get("peers", ()):
        names = (os.path.realpath(os.path.join(os.path.dirname(path), place)) for place in places)
        peers.add(next(filter(os.path.isfile, names), path))
    return sorted(peers - {path})


def _footer(descriptor: int) -> _Footer | None:
    place = os.fstat(descriptor).st_size - _FOOTER.size
    if place <= 0 or place % _SECTOR:
        return None
    data = read_bytes(descriptor, _FOOTER.size, place)
    if len(data) < _FOOTER.size:
        return None
    footer = _Footer(*_FOOTER.unpack(data))
    return footer if footer.magic == _MAGIC and footer.place == place else None


def _manifest(descriptor: int, footer: _Footer, path: str) -> dict[str, Any]:
    """Empty if the flush was interrupted before it was written."""
    if footer.version != _VERSION:
        raise OSError(f"{path!r} holds an unfinished flush by a later version of ooc. Upgrade ooc.")
    data = read_bytes(descriptor, min(footer.manifest_bytes, footer.place), min(footer.start, footer.place))
    if zlib.crc32(data) == footer.manifest_crc:
        return dict(json.loads(data))
    if footer.committed:
        raise _damaged(path)
    return {}


def _pieces(descriptor: int, footer: _Footer, path: str, piece_bytes: int) -> Iterator[np.ndarray]:
    manifest = _manifest(descriptor, footer, path)
    record, count = _record(manifest["row_bytes"]), manifest["count"]
    step = max(piece_bytes // record.itemsize, 1)
    for first in range(0, count, step):
        records = np.empty(min(step, count - first), record)
        offset = footer.start + footer.manifest_bytes + first * record.itemsize
        read_at(descriptor, records.view(np.uint8).data, offset, path)
        yield records


def _record(row_bytes: int) -> np.dtype:
    return np.dtype([("row", "<i8"), ("values", np.uint8, (row_bytes,))])


def _damaged(path: str) -> CorruptDataError:
    return CorruptDataError(
        f"A flush of {path!r} was interrupted and its journal is damaged, so the rows may be a mixture "
        "of two flushes. Restore it from a copy, or read it as it is with numpy.load."
    )


@contextmanager
def _locked(descriptors: Sequence[int], *, shared: bool = False) -> Iterator[bool]:
    """Lock each file once, in an order on which all processes agree. Gives False if one has no locks."""
    by_file = {(status.st_dev, status.st_ino): d for d in descriptors for status in [os.fstat(d)]}
    with ExitStack() as stack:
        locked = 0
        for _, descriptor in sorted(by_file.items()):
            if lock(descriptor, shared=shared):
                stack.callback(unlock, descriptor)
                locked += 1
        yield locked == len(by_file)
