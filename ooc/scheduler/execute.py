"""Run a plan stage by stage, with checkpoints, progress and a report of where the time went."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ooc import graph
from ooc.blocks.memory import MemorySink
from ooc.blocks.sink import Sink
from ooc.blocks.workspaces.base import Checkpoint, Workspace
from ooc.options import Options
from ooc.scheduler.executors.choice import executor_for
from ooc.scheduler.plan import Plan
from ooc.scheduler.runtime import platforms
from ooc.scheduler.runtime.compiler import KERNELS
from ooc.scheduler.runtime.out_of_memory import watching_device
from ooc.scheduler.runtime.progress import Progress
from ooc.scheduler.runtime.stream import Clock, Partial
from ooc.scheduler.stage import EarlierResult
from ooc.units import format_bytes

logger = logging.getLogger("ooc")

# A checkpoint is taken when this much of the job, or this much time, has passed since the last one.
_CHECKPOINT_SHARE = 1 / 32
_CHECKPOINT_SECONDS = 60
# Past this share the job waits for the previous checkpoint instead of skipping one.
_OVERDUE_SHARE = 1 / 20
# After a stage that took less, too little has been freed to be worth the call (benchmark: small).
_TRIMMED_BYTES = 16 * 2**20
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
    job = _Execution(plan, sinks, workspace, options)
    try:
        job.executor.prepare(sources, sinks, workspace if plan.spill_bytes else None)
        with watching_device(plan):
            job.run(start or Checkpoint(0, 0, {}))
    finally:
        job.close()
    for reader in sources:
        reader.check()
    if logger.isEnabledFor(logging.INFO):
        spent = ", ".join(f"{activity} {job.clock.seconds[activity]:.2f} s" for activity in _ACTIVITIES)
        moved = format_bytes(plan.bytes_read), format_bytes(plan.bytes_written)
        logger.info(
            "Ran in %.2f s: %s. The plan reads %s and writes %s.", time.perf_counter() - began, spent, *moved
        )


class _Execution:
    """The state of a running job. It is the `Observer` of each stage in turn."""

    def __init__(self, plan: Plan, sinks: Sequence[Sink], workspace: Workspace, options: Options) -> None:
        self._plan, self._workspace, self.executor = plan, workspace, executor_for(options)
        self._sinks = dict(enumerate(sinks))
        self._in_memory: dict[int, MemorySink] = {}
        self.clock = Clock()
        self._progress = Progress(
            plan.bytes_read + plan.bytes_written or sum(value.nbytes for value in plan.values),
            options.progress,
        )
        self._marks = [
            0.0,
            *itertools.accumulate(stage.tiling.seconds / plan.seconds for stage in plan.stages),
        ]
        self._stage, self._steps = 0, 0.0
        self._saver = ThreadPoolExecutor(1, "ooc-checkpoint")
        self._saving: Future | None = None
        self._saved_share, self._saved_time = 0.0, time.monotonic()

    def run(self, start: Checkpoint) -> None:
        plan = self._plan
        for number, stage in enumerate(plan.stages):
            for slot in stage.slots:
                if plan.values[slot].last_stage >= start.stage:
                    self._open(slot, start.arrays)
            if number == start.stage:
                self._run_stage(number, start.tasks, _take_partial(start.arrays))
            elif number > start.stage:
                self._run_stage(number, 0, {})
        self._await_checkpoint()
        self._progress.reached(1)

    def _run_stage(self, number: int, skip: int, partial: Partial) -> None:
        plan, stage = self._plan, self._plan.stages[number]
        self._stage, self._steps = number, stage.step_count * skip / stage.tiling.tasks
        self.advanced(0)
        if skip:
            self._saved_share = self._share()
        sinks: dict[int, Sink] = {**self._sinks, **self._in_memory}
        bound = stage.bound({slot: sinks[slot].reader() for slot in stage.needs})
        self.executor.run(bound, [sinks[slot] for slot in stage.slots], plan.machine, skip, partial, self)
        if stage.tiling.memory >= _TRIMMED_BYTES:
            platforms.return_freed_memory()
        if stage.tiling.parts > 1:
            # The next stage has no room for a copy of this one's states.
            self._await_checkpoint()
        for slot in stage.slots:
            if slot in self._in_memory and slot in self._sinks and self._in_memory[slot].array.size:
                self._sinks[slot].write((0,) * len(sinks[slot].shape), self._in_memory[slot].array)
        self._in_memory = {
            slot: x for slot, x in self._in_memory.items() if plan.values[slot].last_stage > number
        }
        spent = [s for s in self._sinks if s >= plan.output_count and plan.values[s].last_stage <= number]
        for slot in spent:
            del self._sinks[slot]
        if not plan.resumable:
            for slot in spent:
                self._workspace.drop(_name(slot))
        elif number + 1 < len(plan.stages) and (spent or self._is_due()):
            # A resumed job would need the spills until a checkpoint says that it does not.
            self._checkpoint(number + 1, 0, {}, (), spent)

    def close(self) -> None:
        self._saver.shutdown()
        self._progress.close()
        self.executor.close()

    def advanced(self, steps: float = 1) -> None:
        self._steps += steps
        self._progress.reached(self._share())

    def finished(self, tasks: int, partial: Callable[[], Partial], writes: Sequence[Future] = ()) -> None:
        if self._plan.resumable and tasks < self._plan.stages[self._stage].tiling.tasks and self._is_due():
            # Two copies of the states must not be held at once.
            self._await_checkpoint()
            self._checkpoint(self._stage, tasks, partial(), writes, [])

    def _share(self) -> float:
        low, high = self._marks[self._stage : self._stage + 2]
        return low + (high - low) * self._steps / self._plan.stages[self._stage].step_count

    def _is_due(self) -> bool:
        since = self._share() - self._saved_share
        if self._saving and not self._saving.done():
            return since >= _OVERDUE_SHARE
        return since >= _CHECKPOINT_SHARE or time.monotonic() - self._saved_time >= _CHECKPOINT_SECONDS

    def _await_checkpoint(self) -> None:
        if self._saving:
            with self.clock.spent_on("waiting on writes"):
                self._saving.result()

    def _checkpoint(
        self, stage: int, tasks: int, partial: Partial, writes: Sequence[Future], drop: list[int]
    ) -> None:
        sinks, in_memory = list(self._sinks.values()), dict(self._in_memory)

        def save() -> None:
            for write in writes:
                write.result()
            for sink in sinks:
                sink.sync()
            # Copies, because later tasks go on writing to them while they are saved.
            arrays = {_name(slot): sink.array.copy() for slot, sink in in_memory.items()}
            self._workspace.save(Checkpoint(stage, tasks, arrays | _arrays_from(partial)))
            for slot in drop:
                self._workspace.drop(_name(slot))

        self._await_checkpoint()
        self._saved_share, self._saved_time = self._share(), time.monotonic()
        self._saving = self._saver.submit(save)

    def _open(self, slot: int, saved: dict[str, np.ndarray]) -> None:
        value = self._plan.values[slot]
        if value.in_memory:
            self._in_memory[slot] = MemorySink(value.shape, value.dtype)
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
