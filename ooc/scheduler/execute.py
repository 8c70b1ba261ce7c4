"""Run a plan stage by stage, with checkpoints, progress and a report of where the time went."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from ooc import graph
from ooc.blocks.io import durable
from ooc.blocks.sink import Sink
from ooc.blocks.workspaces.base import Checkpoint, Workspace
from ooc.cache import HeldTiles
from ooc.graph import Node
from ooc.options import Options
from ooc.scheduler import caching, room
from ooc.scheduler.executors.choice import executor_for
from ooc.scheduler.plan import Plan
from ooc.scheduler.reading.scattered import prepared
from ooc.scheduler.runtime.buffers import ValueInMemory
from ooc.scheduler.runtime.compiler import KERNELS
from ooc.scheduler.runtime.out_of_memory import watching_device
from ooc.scheduler.runtime.progress import Progress
from ooc.scheduler.runtime.stream import Clock, Partial
from ooc.scheduler.stage import EarlierResult
from ooc.units import format_bytes
from ooc.work import Work

logger = logging.getLogger("ooc")

# A checkpoint is taken when this much of the job, or this much time, has passed since the last one.
_CHECKPOINT_SHARE = 1 / 32
_CHECKPOINT_SECONDS = 60
# Past this share the job waits for the previous checkpoint instead of skipping one.
_OVERDUE_SHARE = 1 / 20
# A checkpoint that stops the job, or that syncs many outputs, comes only after this many times its own time.
_WORK_PER_COST, _MANY_SINKS = 20, 16
_ACTIVITIES = ("waiting on reads", "kernels", "waiting on writes", "compiling")


def execute(
    plan: Plan, sinks: Sequence[Sink], workspace: Workspace, options: Options, start: Checkpoint | None = None
) -> None:
    """Write the plan's outputs to `sinks`, skipping what `start` covers. The caller syncs and commits.

    The arrays of `start` are taken out of it, since the plan has no room to keep them.
    """
    inputs = [x for stage in plan.stages for x in stage.inputs]
    sources = [reader for reader in graph.readers(inputs) if not isinstance(reader, EarlierResult)]
    for reader in sources:
        reader.check()
    KERNELS.start_job()
    began = time.perf_counter()
    reported = caching.with_cache(plan, options.cache) if logger.isEnabledFor(logging.INFO) else None
    with caching.borrowed(plan, options.cache) as cached:
        with closing(_Execution(plan, sinks, workspace, options)) as job, watching_device(plan):
            job.executor.prepare(sources, sinks, workspace if plan.spill_bytes else None)
            job.run(start or Checkpoint(0, 0, {}), cached)
        for reader in sources:
            reader.check()
    if reported:
        spent = ", ".join(f"{activity} {job.clock.seconds[activity]:.2f} s" for activity in _ACTIVITIES)
        moved = format_bytes(reported.bytes_read), format_bytes(reported.bytes_written)
        logger.info(
            "Ran in %.2f s: %s. The plan reads %s and writes %s.", time.perf_counter() - began, spent, *moved
        )


class _Execution:
    """The state of a running job. It is the `Observer` of each stage in turn."""

    def __init__(self, plan: Plan, sinks: Sequence[Sink], workspace: Workspace, options: Options) -> None:
        self._plan, self._workspace, self.executor = plan, workspace, executor_for(options)
        self._sinks = dict(enumerate(sinks))
        self._in_memory: dict[int, ValueInMemory] = {}
        # The values that earlier stages made, once something has read them.
        self._sources: dict[int, Node] = {}
        # The spills that no stage needs any more, but that the last checkpoint may.
        self._spent: list[int] = []
        self._spill_bytes = plan.spill_bytes
        self._made_by = {slot: number for number, stage in enumerate(plan.stages) for slot in stage.slots}
        self.clock = Clock()
        self._progress = Progress(
            plan.bytes_read + plan.bytes_written or sum(value.nbytes for value in plan.values),
            options.progress,
        )
        self._seconds = plan.seconds
        self._marks = [0.0, *itertools.accumulate(x.tiling.seconds / self._seconds for x in plan.stages)]
        self._stage, self._steps = 0, 0.0
        self._saver = ThreadPoolExecutor(1, "ooc-checkpoint")
        self._saving: Future | None = None
        self._saved_share, self._saved_time = 0.0, time.monotonic()
        self._saving_took = 0.0

    def run(self, start: Checkpoint, cached: Mapping[Hashable, HeldTiles]) -> None:
        plan = self._plan
        self.executor.foresee(plan, start.stage, self, cached)
        for number, stage in enumerate(plan.stages):
            for slot in stage.slots:
                if plan.values[slot].last_stage >= start.stage:
                    self._open(slot, start.arrays)
            if number == start.stage:
                self._run_stage(number, start.tasks, _take_partial(start.arrays))
            elif number > start.stage:
                self._run_stage(number, 0, {})
        self.executor.await_writes(range(len(plan.values)))
        self._await_checkpoint()
        self._progress.reached(1)

    def _run_stage(self, number: int, skip: int, partial: Partial) -> None:
        plan, stage = self._plan, self._plan.stages[number]
        self._stage, self._steps = number, stage.step_count * skip / stage.tiling.tasks
        self.advanced(0)
        if skip:
            self._saved_share = self._share()
        needs = stage.needs
        self.executor.await_writes(needs)
        with prepared(stage.bound({slot: self._source(slot) for slot in needs}), self._workspace) as ready:
            sinks = [self._sink(slot) for slot in stage.slots]
            self.executor.run(ready, sinks, plan.machine, skip, partial, self)
        del ready, sinks
        if stage.tiling.parts > 1:
            # The next stage has no room for a copy of this one's states.
            self._await_checkpoint()
        # Only a value that is stored can be left to be written while the next stage runs.
        self.executor.await_writes([slot for slot in stage.slots if self._sink(slot).in_memory])
        for slot in stage.slots:
            if slot in self._in_memory and slot in self._sinks:
                self._sinks[slot].adopt(self._in_memory[slot].array)
        self._forget([slot for slot in (*needs, *stage.slots) if plan.values[slot].last_stage <= number])
        if number + 1 == len(plan.stages):
            return
        if plan.resumable and (self._is_due() or not self._spills_can_wait()):
            # A resumed job would need the spills until a checkpoint says that it does not.
            self._checkpoint(number + 1, 0, {}, ())

    def _forget(self, slots: list[int]) -> None:
        plan = self._plan
        for slot in slots:
            self._sources.pop(slot, None)
            self._in_memory.pop(slot, None)
            if slot >= plan.output_count and slot in self._sinks:
                self.executor.await_writes([slot])
                if plan.resumable:
                    self._spent.append(slot)
                else:
                    del self._sinks[slot]
                    self._workspace.drop(_name(slot))

    def _spills_can_wait(self) -> bool:
        """Whether the next stage has room on the disk, as planned, beside the spills that are spent."""
        if not self._spent:
            return True
        plan, following = self._plan, self._plan.stages[self._stage + 1]
        spills = (plan.values[slot] for slot in {*self._sinks, *following.slots} if slot >= plan.output_count)
        excess = sum(value.nbytes for value in spills if not value.in_memory) - self._spill_bytes
        # A checkpoint that stopped the job to free less than it writes would gain no room.
        in_memory = self._bytes_in_memory()
        return excess <= (in_memory if in_memory > room.MOST_IN_MEMORY_TO_COPY else 0)

    def _sink(self, slot: int) -> Sink:
        return self._in_memory[slot] if slot in self._in_memory else self._sinks[slot]

    def _source(self, slot: int) -> Node:
        if slot not in self._sources:
            self._sources[slot] = graph.source(self._sink(slot).reader())
        return self._sources[slot]

    def close(self) -> None:
        with ExitStack() as cleanup:
            # Each of these runs even if Ctrl-C interrupts another.
            cleanup.callback(self.executor.close)
            cleanup.callback(self._progress.close)
            cleanup.callback(self._saver.shutdown)

    def earlier_value(self, slot: int) -> Node | None:
        return self._source(slot) if self._made_by[slot] < self._stage else None

    def advanced(self, steps: float = 1) -> None:
        self._steps += steps
        self._progress.reached(self._share())

    def finished(self, tasks: int, partial: Callable[[], Partial], writes: Sequence[Future] = ()) -> None:
        if self._plan.resumable and tasks < self._plan.stages[self._stage].tiling.tasks and self._is_due():
            # Two copies of the states must not be held at once.
            self._await_checkpoint()
            self._checkpoint(self._stage, tasks, partial(), writes)

    def _share(self) -> float:
        low, high = self._marks[self._stage : self._stage + 2]
        return low + (high - low) * self._steps / self._plan.stages[self._stage].step_count

    def _is_due(self) -> bool:
        since, elapsed = self._share() - self._saved_share, time.monotonic() - self._saved_time
        in_memory = self._bytes_in_memory()
        stops_job = in_memory > room.MOST_IN_MEMORY_TO_COPY
        writing = self._plan.machine.rates.seconds(Work(written_bytes=in_memory))
        if stops_job and max(since * self._seconds, elapsed) < _WORK_PER_COST * writing:
            return False
        is_saving = self._saving is not None and not self._saving.done()
        if stops_job or len(self._sinks) >= _MANY_SINKS:
            # No estimate tells what it takes to sync the outputs, but the last checkpoint does.
            if is_saving or elapsed < min(_WORK_PER_COST * self._saving_took, _CHECKPOINT_SECONDS):
                return False
        elif is_saving:
            return since >= _OVERDUE_SHARE
        return since >= _CHECKPOINT_SHARE or elapsed >= _CHECKPOINT_SECONDS

    def _await_checkpoint(self) -> None:
        if self._saving:
            with self.clock.spent_on("waiting on writes"):
                self._saving.result()

    def _bytes_in_memory(self) -> int:
        return sum(self._plan.values[slot].nbytes for slot in self._in_memory)

    def _checkpoint(self, stage: int, tasks: int, partial: Partial, writes: Sequence[Future]) -> None:
        drop, self._spent = self._spent, []
        for slot in drop:
            del self._sinks[slot]
        sinks, in_memory = list(self._sinks.values()), dict(self._in_memory)
        writes = [*self.executor.pending_writes(), *writes]
        copied = self._bytes_in_memory() <= room.MOST_IN_MEMORY_TO_COPY

        def save() -> None:
            for write in writes:
                write.result()
            durable.side_by_side(lambda sink: sink.sync(), sinks)
            # Later tasks go on writing to them while they are saved, unless the job waits.
            arrays = {
                _name(slot): sink.array.copy() if copied else sink.array for slot, sink in in_memory.items()
            }
            self._workspace.save(Checkpoint(stage, tasks, arrays | _arrays_from(partial)))
            for slot in drop:
                self._workspace.drop(_name(slot))
            self._saving_took = time.monotonic() - self._saved_time

        self._await_checkpoint()
        self._saved_share, self._saved_time = self._share(), time.monotonic()
        self._saving = self._saver.submit(save)
        if not copied:
            self._await_checkpoint()

    def _open(self, slot: int, saved: dict[str, np.ndarray]) -> None:
        value = self._plan.values[slot]
        if value.in_memory:
            self._in_memory[slot] = ValueInMemory(value.shape, value.dtype)
            if _name(slot) in saved:
                self._in_memory[slot].array[...] = saved.pop(_name(slot))
        elif slot >= self._plan.output_count:
            assert value.destination.chunk is not None
            self._sinks[slot] = self._workspace.spill(
                _name(slot), value.shape, value.dtype, value.destination.chunk
            )


def _name(slot: int) -> str:
    return f"value-{slot}"


def _arrays_from(partial: Partial) -> dict[str, np.ndarray]:
    return {
        "-".join(map(str, ("state", phase, *at, i))): leaf
        for (phase, at), leaves in partial.items()
        for i, leaf in enumerate(leaves)
    }


def _take_partial(arrays: dict[str, np.ndarray]) -> Partial:
    partial: Partial = {}
    names = [name for name in arrays if name.startswith("state-")]
    numbered = {tuple(map(int, name.split("-")[1:])): arrays.pop(name) for name in names}
    for numbers in sorted(numbered):
        partial.setdefault((numbers[0], numbers[1:-1]), []).append(numbered[numbers])
    return partial
