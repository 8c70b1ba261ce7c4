"""What local sinks share: syncing in batches, and a ledger on disk of what has been synced.

A checkpoint notes the length of each ledger, so a rerun can tell whether the work it skips is still there.
"""

import os
import struct
import threading
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ooc.blocks.io import durable, optional_calls
from ooc.blocks.sink import Sink
from ooc.errors import CorruptDataError

Record = tuple[int, ...]
PARTIAL = ".partial"
_LEDGER = ".ledger"
# Syncing after this many writes bounds the list that waits in memory.
_MOST_UNSYNCED = 2048
# With the process id, this gives each writer its own ledger: appending is not atomic across machines.
_WRITER = uuid.uuid4().hex[:12]
# Copies of a sink in one process share its ledger.
_appending = threading.Lock()


class LocalSink(Sink):
    """Writes `path`. Its ledgers and temporary files go to the folder `side`, under names led by `label`.

    One that is not `lasting` never waits for the disk and keeps no ledger.
    """

    # How many integers describe one write.
    record_length: int

    def __init__(self, path: str, side: str, label: str, lasting: bool) -> None:
        self.path, self.side, self.label, self.lasting = path, side, label, lasting
        self._start()

    def _start(self) -> None:
        self._unsynced: list[Record] = []
        self._listing, self._syncing = threading.Lock(), threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def paths(self) -> tuple[str, ...]:
        return (self.path,)

    @abstractmethod
    def create(self) -> None:
        """Prepare `path` for writing, keeping what it holds."""

    @abstractmethod
    def finish(self, marks: Mapping[str, int] | None = None) -> list[str]:
        """Make `path` a complete array, and return what must still be synced. No write follows.

        `marks` are the `ledger_marks` of `side`, which the many members of a group need list only once.
        """

    @abstractmethod
    def _make_durable(self, records: list[Record]) -> list[Record]:
        """Sync these writes, and return their entries for the ledger."""

    @abstractmethod
    def _damage(self, records: Iterator[Record]) -> str | None:
        """A description of the first of these writes that is no longer as it was written."""

    def _wrote(self, record: Record) -> None:
        if self.lasting:
            with self._listing:
                self._unsynced.append(record)
                full = len(self._unsynced) >= _MOST_UNSYNCED
            if full:
                self.sync()

    def sync(self) -> None:
        with self._syncing:
            with self._listing:
                records, self._unsynced = self._unsynced, []
            if not records:
                return
            try:
                self._append(self._make_durable(records))
            except BaseException:
                # If the caller goes on, these writes must still be synced before a checkpoint or a commit.
                with self._listing:
                    self._unsynced[:0] = records
                raise

    def _append(self, records: list[Record]) -> None:
        entries = b"".join(self._layout.pack(*record) for record in records)
        ledger = os.path.join(self.side, f"{self.label}.{_WRITER}-{os.getpid()}{_LEDGER}")
        with durable.opened(ledger, os.O_WRONLY | os.O_CREAT) as descriptor:
            with _appending:
                size = os.fstat(descriptor).st_size
                try:
                    durable.write_at(descriptor, entries, size)
                except BaseException:
                    # A full disk may have taken part of an entry, which would shift all that follow.
                    with suppress(OSError):
                        os.ftruncate(descriptor, size)
                    raise
            optional_calls.sync(descriptor)
        if not size:
            durable.sync_path(self.side)

    @property
    def _layout(self) -> struct.Struct:
        return struct.Struct(f"<{self.record_length}Q")

    def damage(self, marks: Mapping[str, int]) -> str | None:
        """What has happened to the writes that `marks` cover, if anything has."""
        return self._damage(self._recorded(marks))

    def _recorded(self, marks: Mapping[str, int]) -> Iterator[Record]:
        layout, own = self._layout, f"{self.label}."
        for name in sorted(name for name in marks if name.startswith(own)):
            with open(os.path.join(self.side, name), "r+b") as ledger:
                count = marks[name] // layout.size
                ledger.truncate(count * layout.size)
                yield from (layout.unpack(ledger.read(layout.size)) for _ in range(count))


def ledger_marks(side: str) -> dict[str, int]:
    """The length of each ledger in a folder."""
    with os.scandir(side) as entries:
        return {entry.name: entry.stat().st_size for entry in entries if entry.name.endswith(_LEDGER)}


def check_intact(what: str, side: str, sinks: Sequence[LocalSink], marks: Mapping[str, int]) -> None:
    """Wind the ledgers back to `marks`, and raise CorruptDataError unless what they list is intact."""
    if not all(os.path.exists(sink.path) for sink in sinks):
        raise CorruptDataError(f"the finished part of {what} is gone")
    for name in os.listdir(side):
        if name.endswith((_LEDGER, PARTIAL)) and name not in marks:
            os.unlink(os.path.join(side, name))
    present = ledger_marks(side)
    if any(present.get(name, 0) < length for name, length in marks.items()):
        raise CorruptDataError(f"the record of the finished part of {what} is gone")
    listed = {name: marks[name] for name in present}
    for sink in sinks:
        if damage := sink.damage(listed):
            raise CorruptDataError(f"in {what}, {damage}")
