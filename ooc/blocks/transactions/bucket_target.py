"""Targets in an object store, where the one atomic step is the writing of a single object.

So a new version takes keys that the old one does not use, and writing `zarr.json` switches to it.
"""

import os
import re
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from ooc.blocks.formats.zarr.bucket_sink import BucketSink
from ooc.blocks.formats.zarr.encoding import Encoding, group_metadata
from ooc.blocks.formats.zarr.metadata import METADATA, json_bytes
from ooc.blocks.io import durable, optional_calls
from ooc.blocks.io.remote import Entry, Remote
from ooc.blocks.transactions import commit, overwrite_rules
from ooc.blocks.transactions.bucket_lease import LEASE_KEY, Lease
from ooc.blocks.transactions.locks import LockedFolder
from ooc.blocks.transactions.overwrite_rules import METADATA_FILES, Kind, parse_metadata
from ooc.blocks.transactions.targets import Target
from ooc.errors import CorruptDataError

_LISTING = "listing-"
_CHUNK = r"(c|\d+)([./]\d+)*"
_STORE_KEY = re.compile(rf"([^/]+/)?({_CHUNK}|zarr\.json)|\.zarray|\.zattrs")


def writable(url: str, storage_options: Mapping[str, Any] | None) -> Remote:
    remote = Remote(url, storage_options)
    if not remote.listable:
        raise ValueError(f"{remote.url!r} can only be read. Write to a local path or an s3:// URL.")
    return remote


def remote_reader(remote: Remote) -> Callable[[str], bytes | None]:
    """A function that gives the bytes of a metadata object below `remote`, or None."""

    def read(name: str) -> bytes | None:
        try:
            child = remote.child(name)
            return child.get(0, min(child.head().size, overwrite_rules.LARGEST_METADATA))
        except FileNotFoundError:
            return None

    return read


class BucketTarget(Target):
    """Its work folder, which a job needs in order to resume, goes in the local folder `scratch`."""

    def __init__(
        self,
        url: str,
        kind: Kind,
        overwrite: bool,
        storage_options: Mapping[str, Any] | None,
        scratch: str | None,
    ) -> None:
        self._remote = writable(url, storage_options)
        self.name = self.location = self._remote.url
        self.kind, self._overwrite = kind, overwrite
        if kind == "npy":
            raise ValueError(
                f"{self.name!r} is a .npy file in an object store. Only Zarr can be written there."
            )
        self._read = remote_reader(self._remote)
        self._sinks: dict[str | None, BucketSink] = {}
        # Whether a request to write zarr.json was sent, and is not known to have succeeded.
        self._in_doubt = False
        self._listing = ""
        optional_calls.require_posix(self.name)
        if scratch is not None:
            place = uuid.uuid5(uuid.NAMESPACE_URL, f"{os.getuid()} {self._remote.endpoint} {self.location}")
            work = commit.work_folder(os.path.join(scratch, place.hex))
            # In a shared folder, what another user has put under this name cannot be trusted.
            self.work = work if not os.path.lexists(work) or os.lstat(work).st_uid == os.getuid() else None
        # Credentials are often good for one prefix only, and then the prefixes above cannot be checked.
        with suppress(PermissionError):
            overwrite_rules.check_parents(
                self.name, ((p.url, remote_reader(p)) for p in _parents(self._remote))
            )
        self._check()

    def _survey(self) -> Callable[[str], bool]:
        """Set `taken` from the version that is there now, and return the test for its keys."""
        document = self._read(METADATA)
        metadata, documents = (
            parse_metadata(document),
            (METADATA,) if document is not None else METADATA_FILES,
        )
        self.taken, self._default_keys = frozenset(), False
        if facts := overwrite_rules.saved_tree(metadata):
            self.taken = frozenset(overwrite_rules.members_of(facts["tree"]))
            return lambda key: key in documents or key.partition("/")[0] in self.taken
        if document is None and self._read(".zarray") is None:
            return lambda key: key in documents
        naming = metadata.get("chunk_key_encoding", "v2")
        self._default_keys = (naming.get("name") if isinstance(naming, dict) else naming) == "default"
        pattern = re.compile(r"c([./]\d+)*" if self._default_keys else r"\d+([./]\d+)*")
        return lambda key: key in documents or pattern.fullmatch(key) is not None

    def _check(self, unfinished: bool | None = None) -> None:
        in_use = self._survey()
        if unfinished is None:
            unfinished = self._remote.child(LEASE_KEY).exists()

        def entries() -> Iterator[str]:
            """The names below the target, except for what an earlier writer left unfinished."""
            for key, _, _ in self._remote.list():
                if key not in ("", LEASE_KEY) and (
                    in_use(key) or not (unfinished and _STORE_KEY.fullmatch(key))
                ):
                    yield key.partition("/")[0]

        if self._remote.key and self._remote.exists():
            raise FileExistsError(f"{self.name!r} is an object, not an array store. Choose another path.")
        if self._overwrite:
            overwrite_rules.check_folder(self.name, self.kind, entries(), self._read)
            if self.kind == "group" and (in_use("c") or in_use("0")) and not self.taken:
                # The keys of a member could be those of the old array's chunks.
                raise FileExistsError(f"{self.name!r} is an array, not a saved tree. Choose another path.")
        elif next(entries(), None) is not None:
            raise overwrite_rules.already_exists(self.name)

    def __enter__(self) -> Self:
        self._folder: LockedFolder | None = None
        self._lease = Lease(self._remote)
        self._lease.take()
        self._leased = self._remote.guarded(self._lease.confirm_if_overdue)
        try:
            self._check(unfinished=True)
            if self.work:
                durable.make_folders(os.path.dirname(self.work))
                self._folder = LockedFolder(self.work, self.name, mode=0o700)
        except BaseException:
            self._lease.release(None)
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._folder:
            self._folder.release() if self.keep else self._folder.remove()
        # The new chunks stay after Ctrl-C, because deleting many objects is slow. They also stay if the
        # request that writes zarr.json failed: it may still arrive, and the array would then need them.
        leave = self.keep or self._in_doubt or error[0] is KeyboardInterrupt
        self._lease.release(None if leave else self._tidy)

    def _unfinished(self) -> Iterator[Entry]:
        """The objects of a store that are no part of the version that opens."""
        in_use = self._survey()
        return (
            entry
            for entry in self._remote.list()
            if not in_use(entry.key) and _STORE_KEY.fullmatch(entry.key)
        )

    def _tidy(self) -> None:
        self._leased.delete(entry.key for entry in self._unfinished())

    def begin(self) -> None:
        self._sinks.clear()
        if self._folder:
            self._folder.empty()
        self._tidy()

    def _lines(self) -> Iterator[bytes]:
        return (f"{entry.key} {entry.size} {entry.etag}\n".encode() for entry in self._unfinished())

    def _version(self) -> int:
        return zlib.crc32(self._read(METADATA) or self._read(".zarray") or b"")

    def progress(self) -> dict[str, Any]:
        assert self.work is not None
        # The latest listing stays, since the checkpoint on disk names it until the new one is written.
        for name in os.listdir(self.work):
            if name.startswith(_LISTING) and name != self._listing:
                os.unlink(os.path.join(self.work, name))
        self._listing = _LISTING + uuid.uuid4().hex
        with open(os.path.join(self.work, self._listing), "wb") as file:
            file.writelines(self._lines())
            size = file.tell()
        durable.sync_paths([file.name, self.work])
        return {"replaces": self._version(), "listing": self._listing, "size": size}

    def reattach(self, progress: Mapping[str, Any]) -> None:
        if self._version() != progress["replaces"]:
            raise CorruptDataError(f"{self.name!r} has been replaced since")

    def check_progress(self, progress: Mapping[str, Any]) -> None:
        assert self.work is not None
        self._listing = os.path.basename(progress["listing"])
        path, present = os.path.join(self.work, self._listing), self._lines()
        if not os.path.isfile(path) or os.path.getsize(path) != progress["size"]:
            raise CorruptDataError(f"the record of the finished part of {self.name!r} is gone")
        with open(path, "rb") as file:
            # `in` consumes the iterator up to its match. Both listings are in order of key, so one pass
            # finds every recorded line, and neither has to be in memory.
            if not all(line in present for line in file):
                raise CorruptDataError(f"in {self.name!r}, a finished chunk is missing or damaged")

    def sink(self, encoding: Encoding, member: str | None = None) -> BucketSink:
        if member in self.taken:
            raise BlockingIOError(f"{self.name!r} was saved again while this save was starting. Try again.")
        if member is None and self._default_keys:
            encoding = replace(encoding, naming=("v2", "/"))
        sink = self._sinks[member] = BucketSink(self._leased.child(member or ""), encoding)
        return sink

    def finish(self) -> None:
        self._lease.confirm()
        # A member's zarr.json may be there from an earlier run, and must not count as one of its chunks.
        keys = (entry.key for entry in self._unfinished() if not entry.key.endswith(METADATA))
        found = Counter(key.partition("/")[0] if self.kind == "group" else None for key in keys)
        for member, sink in self._sinks.items():
            if found[member] < sink.encoding.files:
                raise CorruptDataError(
                    f"Chunks of {sink.remote.url!r} vanished before the commit. Store again."
                )
            if member is not None:
                sink.remote.child(METADATA).put(json_bytes(sink.metadata()))

    def publish(self) -> None:
        if self.kind == "group":
            metadata = group_metadata(uuid.uuid4().hex, self.facts)
        else:
            metadata = self._sinks[None].metadata()
        self._lease.confirm()
        self._in_doubt = True
        self._leased.child(METADATA).put(json_bytes(metadata))
        self._in_doubt = False


def _parents(remote: Remote) -> Iterator[Remote]:
    while remote.key:
        remote = remote.parent()
        yield remote
