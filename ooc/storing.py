"""Run a job into stores: check, plan, resume where possible, write and commit."""

import itertools
import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ooc import graph
from ooc.blocks import cleaning, space
from ooc.blocks.boxes import Shape
from ooc.blocks.buckets import BucketTarget
from ooc.blocks.dtypes import BFLOAT16
from ooc.blocks.journal import MALFORMED, Journal
from ooc.blocks.opening import open_reader
from ooc.blocks.remote import is_url
from ooc.blocks.replacing import Kind
from ooc.blocks.scratch import Scratch, checked_scratch
from ooc.blocks.sink import Sink
from ooc.blocks.targets import LocalTarget, Target
from ooc.blocks.workspace import Checkpoint
from ooc.blocks.writers.compressors import codec_metadata
from ooc.blocks.writers.encoding import Encoding, checked_grid
from ooc.errors import CorruptDataError, MemoryBudgetError
from ooc.graph import Node
from ooc.job_identity import difference, identify
from ooc.options import Options, resolve
from ooc.scheduler.execute import execute
from ooc.scheduler.exhaustion import replanning
from ooc.scheduler.machine import Machine
from ooc.scheduler.plan import Output, Plan
from ooc.scheduler.planner import make_plan
from ooc.units import format_bytes

_log = logging.getLogger("ooc")
_BRIEF_SECONDS = 0.05
# A rerun would meet these again, so the work done before them is not worth keeping.
_BAD_INPUT = (ValueError, TypeError, LookupError, ArithmeticError, NotImplementedError, CorruptDataError)
# Readers know these for other formats, and a Zarr folder of that name would only mislead.
_OTHER_FORMATS = (".npz", ".h5", ".hdf5", ".nc", ".zip", ".safetensors", ".bed", ".mat", ".h5ad")


@dataclass(frozen=True)
class Result:
    """An array to write: a whole target, or the `member` of a group."""

    node: Node
    target: Target
    member: str | None = None
    chunks: Shape | None = None
    shards: Shape | None = None
    compressor: Mapping[str, Any] | None = None

    def output(self) -> Output:
        if self.target.kind == "npy":
            return Output(kind="flat")
        return Output(kind="chunks", unit=self.shards or self.chunks, compressed=self.compressor is not None)

    def encoding(self, planned_unit: Shape | None) -> Encoding:
        chunks = tuple(max(int(side), 1) for side in self.chunks or planned_unit or self.node.shape)
        return Encoding(self.node.shape, self.node.dtype, chunks, self.shards, self.compressor)


def store_one(
    node: Node,
    path: str | os.PathLike[str],
    *,
    chunks: Any = None,
    shards: Any = None,
    compressor: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> Node:
    """Write `node` as Zarr v3, or as `.npy` by suffix, and return it opened."""
    resolved = resolve(options)
    target = open_target(path, overwrite, resolved)
    return write([target], [_result(node, target, chunks, shards, compressor)], resolved)[0]


def store_many(arrays: Mapping[Any, Node], *, overwrite: bool = False, **options: Any) -> dict[Any, Node]:
    """Write several arrays in shared passes. Each target is replaced whole, one after another."""
    resolved = resolve(options)
    targets = [open_target(path, overwrite, resolved) for path in arrays]
    ordered = sorted(targets, key=lambda target: f"{target.location}/")
    for first, second in itertools.pairwise(ordered):
        if f"{second.location}/".startswith(f"{first.location}/"):
            raise ValueError(
                f"The targets {first.name!r} and {second.name!r} overlap. Give each its own path."
            )
    results = [_result(node, target) for node, target in zip(arrays.values(), targets, strict=True)]
    return dict(zip(arrays, write(targets, results, resolved), strict=True)) if arrays else {}


def open_target(path: Any, overwrite: bool, options: Options, *, group: bool = False) -> Target:
    """The transaction for `path`, not yet entered. Raises if the path cannot be written."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"The target must be a path or a URL, not {type(path).__name__}.")
    if overwrite not in (True, False):
        raise TypeError(f"overwrite={overwrite!r} is not a switch. Pass True or False.")
    name = os.fsdecode(path).removeprefix("file://")
    if not name:
        raise ValueError("The target's path is empty. Pass one such as 'result.zarr'.")
    if (suffix := suffix_of(name)) in _OTHER_FORMATS:
        raise ValueError(f"{name!r} ends in {suffix}, a format that ooc does not write. Use .zarr or .npy.")
    kind: Kind = "group" if group else "npy" if suffix == ".npy" else "array"
    if is_url(name):
        return BucketTarget(name, kind, overwrite, options.storage_options, _local_scratch(options))
    return LocalTarget(name, kind, overwrite)


def _local_scratch(options: Options) -> str | None:
    if options.scratch is not None:
        return None if is_url(options.scratch) else checked_scratch(options.scratch, None)
    try:
        return space.default_scratch()
    except OSError:
        return None


def suffix_of(path: Any) -> str:
    return os.path.splitext(os.fsdecode(path).rstrip("/"))[1].lower()


def _result(
    node: Node, target: Target, chunks: Any = None, shards: Any = None, compressor: Any = None
) -> Result:
    codec = codec_metadata(compressor, node.dtype)
    if target.kind == "npy" and not (chunks is None and shards is None and codec is None):
        raise ValueError(
            f"{target.name!r} is a .npy file, which has no chunks, shards or compressor. "
            "Leave them out, or store to a .zarr path."
        )
    if target.kind == "npy" and node.dtype == BFLOAT16:
        raise TypeError(
            f"{target.name!r} is a .npy file, which cannot hold bfloat16. "
            "Store to a .zarr path, or convert with astype(np.float32)."
        )
    return Result(
        node, target, None, *checked_grid(node.shape, node.dtype, chunks, shards, bool(codec)), codec
    )


def write(targets: Sequence[Target], results: Sequence[Result], options: Options) -> list[Node]:
    """Compute `results` into `targets`, commit those, and return each result opened."""
    with ExitStack() as stack:
        job = _Job(targets, results, options)
        # In one order, so that of two jobs with the same targets one goes ahead.
        for target in sorted(targets, key=lambda target: target.location):
            stack.enter_context(target)
        replanning(lambda tried: (job if tried is options else _Job(targets, results, tried)).run(), options)
        # While the locks are held, no other writer can have replaced them.
        return [
            graph.source(
                open_reader(r.target.location, key=r.member, storage_options=options.storage_options)
            )
            for r in results
        ]


class _Job:
    """Making one plans it, and so refuses a bad budget before anything on disk is touched."""

    def __init__(self, targets: Sequence[Target], results: Sequence[Result], options: Options) -> None:
        self.targets, self.results, self.options = targets, results, options
        self.nodes = [result.node for result in results]
        local = (target for target in targets if isinstance(target, LocalTarget))
        self.local = sorted(local, key=lambda target: target.location)
        self.resumable = all(target.work for target in targets) and not is_url(options.scratch)
        self.plan = self._plan(options)
        self.scratch = (
            None if options.scratch is None else checked_scratch(options.scratch, options.storage_options)
        )
        for target in targets:
            if self.scratch and f"{self.scratch}/".startswith(f"{target.location}/"):
                raise ValueError(
                    f"scratch={options.scratch!r} lies in the target {target.name!r}, which is replaced as "
                    "a whole. Pass a folder outside it."
                )

    def _plan(self, options: Options, machine: Machine | None = None) -> Plan:
        outputs = [result.output() for result in self.results]
        return make_plan(self.nodes, outputs, options, resumable=self.resumable, machine=machine)

    def _encodings(self) -> list[Encoding]:
        return [result.encoding(unit) for result, unit in zip(self.results, self.plan.units, strict=True)]

    def _sinks(self) -> list[Sink]:
        return [r.target.sink(e, r.member) for r, e in zip(self.results, self._encodings(), strict=True)]

    def _spill_folder(self) -> str:
        if self.scratch is not None:
            return self.scratch
        if self.local and not space.is_in_memory(self.local[0].parent):
            return self.local[0].parent
        return space.default_scratch()

    def run(self) -> None:
        held = sorted((target for target in self.targets if target.work), key=lambda target: target.location)
        journal = Journal(held, self._spill_folder) if held else None
        keep = True
        try:
            self._fill(journal)
            for target in self.targets:
                target.finish()
            for target in self.targets:
                target.publish()
                keep = False
        except _BAD_INPUT:
            keep = False
            raise
        finally:
            keep = keep and journal is not None and journal.has_checkpoint
            for target in held:
                target.keep = keep
            if journal is not None:
                journal.close(keep)

    def _fill(self, journal: Journal | None) -> None:
        for folder in {
            self.scratch,
            *(target.work and os.path.dirname(target.work) for target in self.targets),
        }:
            if folder and not is_url(folder):
                cleaning.sweep(folder)
        resumed, identity = None, None
        earlier = journal is not None and journal.has_checkpoint
        if earlier or not _is_brief(self.plan):
            identity = self._identity()
        if journal is not None and earlier and identity is not None:
            for reader in graph.readers(self.nodes):
                reader.check()
            resumed = self._resume(journal, identity)
        if self.resumable and not isinstance(identity, dict):
            self.resumable = False
            self.plan = replace(self.plan, resumable=False) if identity is None else self._plan(self.options)
        if resumed is None:
            if journal is not None:
                journal.close(keep=False)
            for target in self.targets:
                target.begin()
        self._require_space(journal if resumed else None)
        sinks, start = resumed or (self._sinks(), None)
        if self.resumable and journal is not None:
            journal.job = {
                "identity": identity,
                "budget": self.plan.budget,
                "device memory": self.plan.machine.device_memory,
                "workers": self.plan.machine.workers,
                "signature": _signature(self.plan),
            }
            execute(self.plan, sinks, journal, self.options, start)
            return
        scratch = Scratch(
            self._spill_folder() if self.plan.spill_bytes else self.scratch, self.options.storage_options
        )
        try:
            execute(self.plan, sinks, scratch, self.options)
        finally:
            scratch.close()

    def _identity(self) -> dict[str, Any] | str:
        if not self.resumable:
            return "it has no local scratch folder"
        layouts = [(r.target.location, r.member, r.chunks, r.shards, r.compressor) for r in self.results]
        return identify(self.nodes, layouts, self.options)

    def _resume(
        self, journal: Journal, identity: dict[str, Any] | str
    ) -> tuple[list[Sink], Checkpoint] | None:
        """The sinks and checkpoint of an earlier run, whose plan is adopted; or None, with a warning."""
        fresh, names = self.plan, ", ".join(repr(target.name) for target in self.targets)
        try:
            earlier = journal.earlier_job()
            reason = (
                identity
                if isinstance(identity, str)
                else difference(earlier["identity"], identity, self.nodes)
            )
            reason = reason or self._adopt_plan(earlier)
            if reason is None:
                sinks, start = journal.resume(self._sinks)
                self.options = replace(self.options, memory=self.plan.budget)
                _log.info("Resuming %s at stage %d, after %d tasks.", names, start.stage + 1, start.tasks)
                return sinks, start
        except CorruptDataError as error:
            reason = str(error)
        except MALFORMED:
            reason = "its checkpoint is damaged"
        self.plan = fresh
        _log.warning("Starting afresh on %s, and discarding an unfinished run, because %s.", names, reason)
        return None

    def _adopt_plan(self, earlier: Mapping[str, Any]) -> str | None:
        """Plan as the earlier run did, or say why not."""
        now, available = self.plan.machine, self.plan.budget
        # Any number of a cluster's workers can run a plan that was made for another number.
        workers = now.workers if now.local else earlier["workers"]
        then = replace(now, memory=earlier["budget"], workers=workers)
        if earlier["device memory"] and earlier["device memory"] < (now.device_memory or math.inf):
            then = replace(then, device_memory=earlier["device memory"])
        try:
            if then != now:
                self.plan = self._plan(self.options, then)
        except MemoryBudgetError:
            return "its task and tile sizes no longer fit"
        if _signature(self.plan) != earlier["signature"]:
            return "the job is now planned with other task and tile sizes"
        if self.plan.peak_memory > available:
            return (
                f"its tasks need {format_bytes(self.plan.peak_memory)} of memory "
                f"and the budget is now {format_bytes(available)}"
            )
        return None

    def _require_space(self, resumed: Journal | None) -> None:
        needs = []
        for target in self.local:
            encodings = [
                e for r, e in zip(self.results, self._encodings(), strict=True) if r.target is target
            ]
            size, files = sum(e.stored_bytes for e in encodings), sum(e.files + 1 for e in encodings)
            if any(encoding.compressor for encoding in encodings):
                # There is no telling how well it will compress, only that each file takes some room.
                size = files
            need = space.Need(target.parent, repr(target.name), size, files)
            needs.append(need.less([target.staged] if resumed else []))
        if self.plan.spill_bytes and not is_url(self.scratch):
            need = space.Need(self._spill_folder(), "spills", self.plan.spill_bytes, self.plan.spill_files)
            needs.append(need.less(resumed.spill_folders() if resumed else []))
        space.require_space(needs)


def _is_brief(plan: Plan) -> bool:
    """Whether fingerprints and checkpoints would cost more than doing the job again."""
    return plan.seconds < _BRIEF_SECONDS and all(math.prod(stage.counts) == 1 for stage in plan.stages)


def _signature(plan: Plan) -> str:
    return graph.digest_of(json.dumps([plan.signature, plan.units], sort_keys=True, default=int)).hex()
