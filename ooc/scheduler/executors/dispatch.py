"""Deal a stage's tasks out to workers in batches, and take the results back in order.

Only finished prefixes of the task list are reported, and the parts of a split fold are combined from
first to last. So neither checkpoints nor the result's bits depend on which worker was quicker.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ooc import forks
from ooc.blocks.boxes import Shape
from ooc.blocks.sink import Sink
from ooc.kernel import numpy_semantics
from ooc.scheduler.executors.base import Observer
from ooc.scheduler.machine import Machine
from ooc.scheduler.runtime import compiler
from ooc.scheduler.runtime.devices import host_device
from ooc.scheduler.runtime.prefetch import Prefetcher
from ooc.scheduler.runtime.stage_kernels import StageKernels
from ooc.scheduler.runtime.states import empty_state
from ooc.scheduler.runtime.stream import Clock, Partial, Stream
from ooc.scheduler.runtime.workshop import Workshop
from ooc.scheduler.stage import Stage, Task

# A batch runs and the next waits behind it. The planner allows for the results of that many.
_BATCHES_PER_WORKER = 2
# How far, in batches for each worker, the others may run ahead of the oldest unfinished batch.
_WINDOW = 8
# Each batch fills and drains a pipeline, so it should last about this long; but a stage needs enough
# batches to share out evenly and to resume from (benchmark: cluster).
_BATCH_SECONDS = 2.0
_FEWEST_BATCHES, _FEWEST_FOR_EACH_WORKER = 16, 4
_LONGEST_BATCH = 2048
# Behind a task this long, a waiting batch would save little and might keep another worker idle at the end.
_LONG_TASK_SECONDS = 0.25


@dataclass(frozen=True, repr=False)
class Batch:
    tasks: tuple[Task, ...]
    # The states that the tasks start from.
    partial: Partial = field(default_factory=dict)


@dataclass(repr=False)
class Outcome:
    # The states that the tasks left unfinished.
    partial: Partial
    seconds: dict[str, float]
    # What a worker could not write itself: which sink, where, and the values.
    blocks: list[tuple[int, Shape, np.ndarray]] = field(default_factory=list)


def run_batch(
    stage: Stage,
    sinks: Sequence[Sink],
    device: Any,
    machine: Machine,
    batch: Batch,
    check: Callable[[], None],
) -> Outcome:
    """`check` raises once the job has ended."""
    check()
    clock = Clock()
    with closing(Workshop(device, machine)) as workshop:
        kernels, prefetcher = StageKernels(stage, workshop), Prefetcher(stage, workshop)
        prefetcher.begin(stage)
        with Stream(stage, sinks, workshop, clock, check, kernels, prefetcher) as stream:
            stream.restore(batch.partial)
            for _ in stream.run(batch.tasks):
                pass
            partial = stream.partial()
            stream.drain()
    workshop.buffers.await_loans()
    return Outcome(partial, dict(clock.seconds))


class Workers(ABC):
    """Workers set up for one stage. Each runs one batch at a time."""

    @abstractmethod
    def names(self) -> Sequence[Hashable]:
        """Those that are there now; at least one."""

    @abstractmethod
    def submit(self, name: Any, batch: Batch) -> Any:
        """A future whose `result()` is the batch's `Outcome`."""

    @abstractmethod
    def next_done(self) -> Any:
        """Wait for a future that has not been returned before. Raises the error of a failed one."""

    @abstractmethod
    def stop(self) -> None:
        """Give up what is unfinished, and wait until none of it runs."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass(eq=False)
class _Sent:
    batch: Batch
    worker: Hashable
    # None once its outcome has been taken.
    future: Any
    done: bool = False


class Dealer:
    """Runs one stage on `workers`."""

    def __init__(
        self, stage: Stage, sinks: Sequence[Sink], machine: Machine, workers: Workers, observer: Observer
    ) -> None:
        self._stage, self._sinks, self._machine = stage, sinks, machine
        self._workers, self._observer = workers, observer
        self._window: deque[_Sent] = deque()
        self._load: Counter[Hashable] = Counter()
        self._task_seconds = stage.tiling.seconds * machine.workers / stage.tiling.tasks
        long = stage.tiling.parts == 1 and self._task_seconds > _LONG_TASK_SECONDS
        self._most_load = 1 if long else _BATCHES_PER_WORKER

    def run(self, skip: int, partial: Partial) -> None:
        """`partial` is updated in place, and is empty afterwards."""
        try:
            self._deal(skip, partial)
        except BaseException:
            self._workers.stop()
            raise
        finally:
            self._window.clear()
            self._workers.close()

    def _deal(self, finished: int, partial: Partial) -> None:
        batches, window, parts = self._batches(finished), self._window, self._stage.tiling.parts
        self._fill(batches)
        while window:
            if not window[0].done:
                future = self._workers.next_done()
                sent = next(sent for sent in window if sent.future is future)
                sent.done = True
                # The state of a part stays with its worker until its turn, which bounds what is held here.
                if sent.batch.tasks[0].finish:
                    self._take(sent)
                del future, sent
            else:
                head = window.popleft()
                last = head.batch.tasks[-1]
                if not last.finish:
                    self._combine(partial, self._take(head).partial)
                if last.part == parts - 1 and not last.finish:
                    window.appendleft(self._send(Batch((Task(last.panel, None, True),), dict(partial))))
                    partial.clear()
                else:
                    finished += len(head.batch.tasks)
                    self._observer.finished(finished, partial.copy)
                del head
            self._fill(batches)

    def _batches(self, skip: int) -> Iterator[Batch]:
        tasks = itertools.islice(self._stage.tasks(), skip, None)
        if self._stage.tiling.parts > 1:
            yield from (Batch((task._replace(finish=False),)) for task in tasks)
            return
        size = self._batch_size()
        while batch := tuple(itertools.islice(tasks, size)):
            yield Batch(batch)

    def _batch_size(self) -> int:
        tiling, machine = self._stage.tiling, self._machine
        size = min(
            int(_BATCH_SECONDS / self._task_seconds),
            tiling.tasks // max(_FEWEST_BATCHES, _FEWEST_FOR_EACH_WORKER * machine.workers),
            _LONGEST_BATCH,
        )
        returned = sum(math.prod(sink.shape) * sink.dtype.itemsize for sink in self._sinks if sink.in_memory)
        if returned and not machine.local:
            # The plan allows for the blocks of single tasks. More must fit in what it leaves free.
            spare = (machine.memory - tiling.memory) // (4 * _BATCHES_PER_WORKER)
            size = min(size, spare * tiling.tasks // returned)
        return max(size, 1)

    def _fill(self, batches: Iterator[Batch]) -> None:
        names = self._workers.names()
        while len(self._window) < _WINDOW * len(names):
            if min(self._load[name] for name in names) >= self._most_load:
                return
            if (batch := next(batches, None)) is None:
                return
            self._window.append(self._send(batch))

    def _send(self, batch: Batch) -> _Sent:
        name = min(self._workers.names(), key=self._load.__getitem__)
        self._load[name] += 1
        return _Sent(batch, name, self._workers.submit(name, batch))

    def _take(self, sent: _Sent) -> Outcome:
        outcome: Outcome = sent.future.result()
        sent.future = None
        self._load[sent.worker] -= 1
        for number, origin, block in outcome.blocks:
            self._sinks[number].write(origin, block)
        for activity, seconds in outcome.seconds.items():
            # The mean over the workers, which can be compared with the job's own time.
            self._observer.clock.seconds[activity] += seconds / self._machine.workers  # type: ignore[assignment]
        if sent.batch.tasks[0].part is not None:
            self._observer.advanced(self._stage.step_count * len(sent.batch.tasks) / self._stage.tiling.tasks)
        return outcome

    def _combine(self, partial: Partial, later: Partial) -> None:
        # With a cluster, these are the only kernels that run in this process.
        forks.require_own_runtime()
        variant = compiler.Variant(self._stage.tiling.tile, host_device(), self._machine.precision)
        with numpy_semantics(), jax.default_device(variant.device):
            for key, leaves in later.items():
                if key in partial:
                    phase = self._stage.program.phases[key[0]]
                    layout = empty_state(
                        phase.stateful, variant.tile, variant.device.platform, variant.precision
                    ).layout
                    states = (jax.tree.unflatten(layout, x) for x in (partial[key], leaves))
                    leaves = [
                        np.asarray(x) for x in jax.tree.leaves(compiler.combined(phase, variant, *states))
                    ]
                partial[key] = leaves
