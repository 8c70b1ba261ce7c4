"""The workspace of a job that can resume: its checkpoint, its spills, and the proof that they are intact."""

import os
import re
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.formats.zarr.local_sink import ZarrSink
from ooc.blocks.io import durable
from ooc.blocks.io.ledger import check_intact, ledger_marks
from ooc.blocks.sink import Sink
from ooc.blocks.transactions.locks import LockedFolder
from ooc.blocks.transactions.targets import Target
from ooc.blocks.workspaces import checkpoints, cleaning
from ooc.blocks.workspaces.base import Checkpoint, Workspace, temporary_file_in
from ooc.errors import CorruptDataError

# What a checkpoint that passes its checksum, but was not written by this code, could raise.
MALFORMED = (LookupError, TypeError, ValueError)
# An empty file with this suffix tells a rerun that a listed spill was dropped, and not lost.
_DROPPED = ".dropped"


class Journal(Workspace):
    """For `targets`, which the caller holds. The checkpoint lies in the first work folder."""

    def __init__(self, targets: Sequence[Target], find_scratch: Callable[[], str]) -> None:
        # Called only if there are spills, since there may be no suitable folder.
        self._targets, self._find_scratch = targets, find_scratch
        self._works = [target.work for target in targets if target.work]
        self._path = os.path.join(self._works[0], "checkpoint")
        # What each checkpoint says of the job. Set it before the first.
        self.job: Mapping[str, Any] = {}
        self._spill_folder: LockedFolder | None = None
        self._spills: dict[str, ZarrSink] = {}
        # The folders of the spills that the checkpoint on disk lists.
        self._recorded: set[str] = set()
        # Checkpoints are saved by a thread of their own.
        self._changing = threading.RLock()
        self._anchored: set[str] = set()
        self._earlier_scratch = ""

    @property
    def has_checkpoint(self) -> bool:
        return os.path.isfile(self._path)

    def earlier_job(self) -> Mapping[str, Any]:
        """`job` as the checkpoint on disk has it. Raises CorruptDataError."""
        facts = checkpoints.read_facts(self._path)
        self._earlier_scratch = os.path.dirname(facts["spill folder"] or "")
        return dict(facts["job"])

    def resume(self, make_sinks: Callable[[], list[Sink]]) -> tuple[list[Sink], Checkpoint]:
        """The targets' sinks and where to carry on. Raises CorruptDataError if finished work was lost."""
        facts = checkpoints.read_facts(self._path)
        for target, progress in zip(self._targets, facts["targets"], strict=True):
            target.reattach(progress)
        sinks = make_sinks()
        for target, progress in zip(self._targets, facts["targets"], strict=True):
            target.check_progress(progress)
        if facts["spills"]:
            self._reopen_spills(facts)
        return sinks, Checkpoint(facts["stage"], facts["tasks"], checkpoints.read_arrays(self._path))

    def _reopen_spills(self, facts: Mapping[str, Any]) -> None:
        scratch = self._find_scratch()
        path = os.path.join(scratch, cleaning.SCRATCH_PREFIX + _hex(facts["spill folder"][-32:]))
        if not os.path.isdir(path):
            raise CorruptDataError(f"its spills are not in {scratch!r}")
        self._spill_folder = LockedFolder(path, path)
        for name, spill in facts["spills"].items():
            side = os.path.join(path, _hex(spill["folder"]))
            if os.path.exists(side + _DROPPED):
                continue
            sink = _spill_sink(side, spill["shape"], checkpoints.DTYPES[spill["dtype"]], spill["chunks"])
            self._spills[name] = sink
            check_intact("a spill", side, [sink], spill["marks"])
            self._recorded.add(side)
        for entry in os.listdir(path):
            if os.path.isdir(later := os.path.join(path, entry)) and later not in self._recorded:
                durable.remove(later)

    def close(self, keep: bool) -> None:
        """Let go of the spills. Without `keep`, remove the checkpoint and every spill that it refers to."""
        folder, self._spill_folder = self._spill_folder, None
        self._spills, self._recorded = {}, set()
        if folder and keep and os.path.exists(os.path.join(folder.path, cleaning.CHECKPOINT_POINTER)):
            folder.release()
        elif folder:
            folder.remove()
        if not keep:
            with suppress(OSError):
                os.unlink(self._path)
            if self._earlier_scratch:
                cleaning.sweep(self._earlier_scratch)

    def spill_folders(self) -> list[str]:
        return [sink.path for sink in self._spills.values()]

    def spill(self, name: str, shape: Shape, dtype: np.dtype, chunks: Shape) -> ZarrSink:
        with self._changing:
            if name not in self._spills:
                if self._spill_folder is None:
                    durable.make_folders(scratch := self._find_scratch())
                    path = os.path.join(scratch, cleaning.SCRATCH_PREFIX + uuid.uuid4().hex)
                    self._spill_folder = LockedFolder(path, path, mode=0o700)
                os.mkdir(side := os.path.join(self._spill_folder.path, uuid.uuid4().hex))
                sink = _spill_sink(side, shape, dtype, chunks)
                sink.create()
                self._spills[name] = sink
            return self._spills[name]

    def temporary_file(self) -> IO[bytes]:
        return temporary_file_in(self._find_scratch())

    def drop(self, name: str) -> None:
        """The last checkpoint must not need it."""
        with self._changing:
            sink = self._spills.pop(name, None)
            if sink and sink.side in self._recorded:
                durable.write_file(sink.side + _DROPPED)
        if sink:
            durable.remove(sink.side)

    def save(self, checkpoint: Checkpoint) -> None:
        with self._changing:
            self._anchor()
            spills = {
                name: {
                    "folder": os.path.basename(sink.side),
                    "shape": sink.shape,
                    "dtype": sink.dtype.name,
                    "chunks": sink.encoding.chunks,
                    "marks": ledger_marks(sink.side),
                }
                for name, sink in self._spills.items()
            }
            facts = {
                "job": self.job,
                "stage": int(checkpoint.stage),
                "tasks": int(checkpoint.tasks),
                "targets": [target.progress() for target in self._targets],
                "spill folder": self._spill_folder and self._spill_folder.path,
                "spills": spills,
            }
            self._recorded = {sink.side for sink in self._spills.values()}
        checkpoints.write_checkpoint(self._path, facts, checkpoint.arrays)

    def _anchor(self) -> None:
        """Make the folders that a checkpoint refers to durable, and keep sweeps away from them."""
        folders = [*self._works, *([self._spill_folder.path] if self._spill_folder else [])]
        unsynced = []
        for folder in set(folders) - self._anchored:
            pointer = os.path.join(folder, cleaning.CHECKPOINT_POINTER)
            with durable.opened(pointer, os.O_WRONLY | os.O_CREAT) as descriptor:
                # Not truncated first: a resumed job already relies on it.
                os.ftruncate(descriptor, durable.write_at(descriptor, os.fsencode(self._path), 0))
            unsynced += [pointer, folder, os.path.dirname(folder)]
        unsynced += [os.path.dirname(s.side) for s in self._spills.values() if s.side not in self._recorded]
        durable.sync_paths(list(dict.fromkeys(unsynced)))
        self._anchored.update(folders)


def _spill_sink(side: str, shape: Sequence[int], dtype: np.dtype, chunks: Sequence[int]) -> ZarrSink:
    encoding = Encoding(tuple(map(int, shape)), dtype, tuple(map(int, chunks)))
    return ZarrSink(os.path.join(side, "data"), encoding, side)


def _hex(name: str) -> str:
    if not re.fullmatch("[0-9a-f]{32}", name):
        raise CorruptDataError("its checkpoint is damaged")
    return name
