"""The transaction that takes a path from its old contents to a new result.

with target:                    # locks it
    target.begin()
    sink = target.sink(...)     # once for an array; once for each member of a group
    ...
    target.finish()             # everything durable, and nothing visible
    target.publish()
"""

import os
import stat
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from ooc.blocks.formats.npy_sink import NpySink
from ooc.blocks.formats.zarr.encoding import Encoding, group_metadata
from ooc.blocks.formats.zarr.local_sink import ZarrSink
from ooc.blocks.formats.zarr.metadata import METADATA, json_bytes
from ooc.blocks.io import durable, optional_calls
from ooc.blocks.io.ledger import LocalSink, check_intact, ledger_marks
from ooc.blocks.sink import Sink
from ooc.blocks.transactions import commit
from ooc.blocks.transactions.locks import LockedFolder
from ooc.blocks.transactions.overwrite_rules import Kind, check_local
from ooc.errors import CorruptDataError


class Target(ABC):
    """Making one checks that the path may be written, and changes nothing."""

    # The path as the user spelled it, and in a form that is equal for equal places.
    name: str
    location: str
    kind: Kind
    # What a group records under its attribute "ooc". Set it before `finish`.
    facts: Mapping[str, Any] = {}
    # Names that members of the new group cannot have.
    taken: frozenset[str] = frozenset()
    # Whether unfinished work outlasts the `with` block, for a rerun.
    keep = False
    # A local folder that the `with` block holds, and a checkpoint can use. Without one, nothing resumes.
    work: str | None = None

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    @abstractmethod
    def begin(self) -> None:
        """Start from nothing, discarding what an earlier run left."""

    @abstractmethod
    def sink(self, encoding: Encoding, member: str | None = None) -> Sink:
        """Asking again for a member keeps its chunks, so an array may grow: sync its old sink first."""

    @abstractmethod
    def progress(self) -> dict[str, Any]:
        """For a checkpoint: JSON by which a rerun can check what the sinks have synced so far."""

    @abstractmethod
    def reattach(self, progress: Mapping[str, Any]) -> None:
        """In place of `begin`. Raises CorruptDataError if the unfinished result is gone."""

    @abstractmethod
    def check_progress(self, progress: Mapping[str, Any]) -> None:
        """Once the sinks are made again, raise CorruptDataError unless their finished work is intact."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def publish(self) -> None: ...


class LocalTarget(Target):
    work: str

    def __init__(self, name: str, kind: Kind, overwrite: bool) -> None:
        self.name, self.kind, self._overwrite = name, kind, overwrite
        self.location = os.path.realpath(os.path.expanduser(name))
        self.parent = os.path.dirname(self.location)
        self.work = commit.work_folder(self.location)
        self.staged = os.path.join(self.work, commit.STAGED)
        # Where the sinks keep their ledgers.
        self.side = os.path.dirname(self.staged)
        self.sinks: dict[str | None, LocalSink] = {}
        self._anchored = False
        commit.recover(self.location)
        self._check()

    def _check(self) -> None:
        check_local(self.name, self.location, self.kind, self._overwrite)

    def __enter__(self) -> Self:
        self._new_folders = durable.make_folders(self.parent)
        try:
            self._folder = LockedFolder(self.work, self.name)
        except BaseException:
            durable.remove_if_empty(self._new_folders)
            raise
        try:
            commit.restore(self.work)
            # Another writer may have finished while we waited for the lock.
            self._check()
        except BaseException:
            self.keep = os.path.exists(self.side)
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            # If this fails the folder must stay, as it holds the only copy of the previous version.
            with suppress(OSError):
                commit.restore(self.work)
                if not self.keep:
                    self._folder.remove()
                    durable.remove_if_empty(self._new_folders)
        finally:
            self._folder.release()

    def begin(self) -> None:
        self._folder.empty()
        self.sinks.clear()
        os.mkdir(self.side)
        if self.kind == "group":
            os.mkdir(self.staged)

    def sink(self, encoding: Encoding, member: str | None = None) -> LocalSink:
        sink: LocalSink
        if self.kind == "npy":
            sink = NpySink(self.staged, encoding.shape, encoding.dtype, self.side)
        else:
            label = self.sinks[member].label if member in self.sinks else str(len(self.sinks))
            path = self.staged if member is None else os.path.join(self.staged, member)
            sink = ZarrSink(path, encoding, self.side, label)
        sink.create()
        self.sinks[member] = sink
        return sink

    def progress(self) -> dict[str, Any]:
        if not self._anchored:
            durable.sync_paths([self.side, *self._ancestors()])
            self._anchored = True
        return {"inode": os.stat(self.staged).st_ino, "marks": ledger_marks(self.side)}

    def reattach(self, progress: Mapping[str, Any]) -> None:
        # After an exchange the same path holds the previous version.
        if not os.path.exists(self.staged) or os.stat(self.staged).st_ino != progress["inode"]:
            raise CorruptDataError(f"the unfinished result for {self.name!r} is gone")

    def check_progress(self, progress: Mapping[str, Any]) -> None:
        check_intact(repr(self.name), self.side, list(self.sinks.values()), progress["marks"])

    def _ancestors(self) -> list[str]:
        """The folders whose entries changed when the target's parents were made."""
        return [os.path.dirname(folder) for folder in self._new_folders]

    def finish(self) -> None:
        with suppress(FileNotFoundError, PermissionError):
            # A private array stays private.
            old, new = os.stat(self.location).st_mode, os.stat(self.staged).st_mode
            if stat.S_IFMT(old) == stat.S_IFMT(new):
                optional_calls.set_mode(self.staged, stat.S_IMODE(old) | (new & stat.S_IRWXU))
        marks = ledger_marks(self.side)
        unsynced = [path for sink in self.sinks.values() for path in sink.finish(marks)]
        if self.kind == "group":
            metadata = os.path.join(self.staged, METADATA)
            durable.write_file(metadata, json_bytes(group_metadata(uuid.uuid4().hex, self.facts)))
            unsynced.append(metadata)
        # The tensors of a safetensors file all name the one path.
        durable.sync_paths(list(dict.fromkeys([*unsynced, self.staged, *self._ancestors()])))
        # Hours may have passed, and other programs do not take our lock.
        self._check()

    def publish(self) -> None:
        commit.publish(self.location)
