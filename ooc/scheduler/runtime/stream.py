"""The one loop that runs tasks: threads read ahead, the device computes, threads write behind.

A task is a list of steps, each one call of one phase's kernel. The first task of `(a @ b).max(1)`, planned
as in `planning/nest_costs.py`, covers tiles 0 and 1 of both i and j, and starts like this:

    phase 0 at i=0 j=0 k=0    reads a[0, 0] and b[0, 0], and starts the total at (0, 0)
    phase 0 at i=1 j=0 k=0    reads a[1, 0], finds b[0, 0] kept, and starts the total at (1, 0)
    ...
    phase 0 at i=0 j=0 k=7    completes the total at (0, 0)
    phase 1 at i=0 j=0        folds it into the maxima at 0, and frees it

Its 34 steps leave two tiles of maxima unfinished. Those are the `Partial` that a checkpoint saves and
the next task starts from. Phase 2 writes them after the last j.

The loop asks the `Prefetcher` for the tiles of coming steps until the plan's buffers are taken. It then
runs the oldest step, which frees buffers, and asks again.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import jax
import numpy as np

from ooc import forks, graph
from ooc.blocks.boxes import Shape
from ooc.blocks.sink import Sink
from ooc.graph import Node
from ooc.kernel import State, numpy_semantics
from ooc.scheduler.machine import Machine
from ooc.scheduler.program import extents
from ooc.scheduler.runtime import compiler
from ooc.scheduler.runtime.chunk_buffer import ChunkBuffer
from ooc.scheduler.runtime.compiler import Variant
from ooc.scheduler.runtime.prefetch import LoadedTile, Prefetcher, Submit
from ooc.scheduler.stage import Stage, Step, Task

# The leaves of each unfinished state, by phase and tile.
Partial = dict[tuple[int, Shape], list[np.ndarray]]

# Below this, handing a tile to a thread takes longer than reading it (benchmark: small).
_THREADED_BYTES = 2**16
# Below this many elements masks cost nothing, so one kernel serves full and edge tiles.
_ALWAYS_MASKED = 2**16
# Steps whose tiles are all kept need no buffer, so only this stops the queue from taking a whole stage.
_MOST_STEPS_AHEAD = 256
# One for each writing thread, and one waiting. The plan's memory allows for that many.
_MOST_WRITES_BEHIND = 3
# Results this large are worth writing into the memory of earlier ones (benchmark: elementwise, transpose).
_RECYCLED_BYTES = 2**21


class Clock:
    """Where the time of the computing threads went."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def spent_on(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[activity] += time.perf_counter() - start  # type: ignore[assignment]


def _at_once(function: Callable[..., Any], *args: Any) -> Future:
    future: Future = Future()
    future.set_result(function(*args))
    return future


def _run_kernel(kernel: Callable[..., Any], *args: Any) -> Any:
    # JAX returns before the kernel has finished. Releasing the tiles any earlier would let
    # a reader overwrite them.
    return jax.block_until_ready(kernel(*args))


class Stream:
    """Runs tasks of one bound stage on one device. Use it as a context manager, from one thread."""

    def __init__(
        self,
        stage: Stage,
        sinks: Sequence[Sink],
        device: Any,
        machine: Machine,
        clock: Clock,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_step` is called after each step of the first phase, and may raise to stop the stream."""
        forks.require_own_runtime()
        self._stage, self._clock, self._on_step = stage, clock, on_step
        self._variant = Variant(stage.tiling.tile, device, machine.precision)
        self._chunk_buffers = [ChunkBuffer(sink) for sink in sinks]
        self._one_step = math.prod(stage.counts) == 1
        self._remote = {x for x in stage.inputs if any(r.layout.latency for r in graph.readers([x]))}
        self._readers = ThreadPoolExecutor(stage.tiling.readers, "ooc-read")
        self._writers = ThreadPoolExecutor(stage.tiling.writers, "ooc-write")
        self._computer = ThreadPoolExecutor(1, "ooc-compute")
        self._prefetcher = Prefetcher(stage, device, machine.device_memory is not None, self._how_to_read)
        self._writes: deque[Future] = deque()
        self._states: dict[tuple[int, Shape], State] = {}
        self._kernels: dict[Any, Any] = {}
        program = stage.program
        self._state_labels = [sorted(phase.labels) for phase in program.phases]
        self._padded = [stage.padded_labels(phase) for phase in program.phases]
        self._calls_python = [
            any(call.kernel.calls_python for call in (*phase.calls, *program.folds_fed_by(phase)))
            for phase in program.phases
        ]
        self._cleanup = ExitStack()
        # Results that have been written, whose memory later results reuse. Fresh pages are slow to touch.
        self._spares: list[list[tuple]] = [[] for _ in program.phases]
        self._recycles = [
            device.platform == "cpu"
            and math.prod(stage.counts[label] for label in phase.labels) > 2 * _MOST_WRITES_BEHIND
            and any(
                math.prod(extents(write.labels, stage.tiling.tile)) * write.dtype.itemsize >= _RECYCLED_BYTES
                for write in phase.writes
            )
            for phase in program.phases
        ]

    def __enter__(self) -> Self:
        # Each of these runs even if Ctrl-C interrupts another.
        self._cleanup.callback(self._free)
        for threads in (self._writers, self._computer, self._readers):
            self._cleanup.callback(threads.shutdown, cancel_futures=True)
        self._cleanup.enter_context(numpy_semantics())
        return self

    def __exit__(self, *error: object) -> None:
        prefetcher = self._prefetcher
        with self._cleanup:
            if error[0] is None:
                self.drain()
        # After an error, its traceback holds tiles.
        if error[0] is None:
            prefetcher.await_buffers()

    def _free(self) -> None:
        self._prefetcher.close()
        # A traceback would otherwise keep every buffer alive.
        del self._prefetcher, self._states, self._chunk_buffers, self._spares

    def run(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Yields each task when its kernels have run. Its writes may still be in `pending_writes`."""
        coming = (item for task in tasks for group in (self._stage.steps(task), [task]) for item in group)
        queue: deque[Task | tuple[Step, list[Future], list[LoadedTile]]] = deque()
        item = next(coming, None)
        while queue or item is not None:
            while item is not None and len(queue) < _MOST_STEPS_AHEAD:
                if isinstance(item, Task):
                    queue.append(item)
                elif not queue or self._prefetcher.has_room(item):
                    queue.append((item, *self._prefetcher.request(item)))
                else:
                    break
                item = next(coming, None)
            if isinstance(queue[0], Task):
                yield queue.popleft()  # type: ignore[misc]
            else:
                self._compute(*queue.popleft())  # type: ignore[arg-type]

    def pending_writes(self) -> list[Future]:
        return list(self._writes)

    def drain(self, leave: int = 0) -> None:
        with self._clock.spent_on("waiting on writes"):
            while len(self._writes) > leave:
                self._writes.popleft().result()

    def partial(self) -> Partial:
        """A copy of the states that the next part of a panel starts from."""
        return {key: [np.array(x) for x in jax.tree.leaves(state)] for key, state in self._states.items()}

    def restore(self, partial: Partial) -> None:
        """Replace the unfinished states."""
        self._states = {}
        for (phase, at), leaves in partial.items():
            layout = jax.tree.structure(self._init(phase).out_info)
            # Copies, because JAX cannot update in place a buffer that it shares with NumPy.
            placed = [compiler.own_copy(x, self._variant.device) for x in leaves]
            self._states[phase, at] = jax.tree.unflatten(layout, placed)

    def _how_to_read(self, node: Node, shape: Shape) -> Submit:
        large = math.prod(shape) * node.dtype.itemsize >= _THREADED_BYTES and not self._one_step
        return self._readers.submit if large or node in self._remote else _at_once

    def _launch(self, phase: int, kernel: Callable[..., Any], *args: Any) -> Any:
        if not self._calls_python[phase]:
            return _run_kernel(kernel, *args)
        # Python runs signal handlers on the main thread only. If that were inside the kernel's call to
        # Python, XLA would turn Ctrl-C into an error of its own. The other thread needs JAX's settings too.
        return self._computer.submit(numpy_semantics()(_run_kernel), kernel, *args).result()

    def _init(self, phase: int) -> Any:
        if phase not in self._kernels:
            with self._clock.spent_on("compiling"):
                self._kernels[phase] = compiler.compiled_init(
                    self._stage.program.phases[phase], self._variant
                )
        return self._kernels[phase]

    def _spares_for(self, phase: int) -> tuple:
        if self._spares[phase]:
            return self._spares[phase].pop()
        with self._clock.spent_on("compiling"):
            return compiler.compiled_spares(self._stage.program.phases[phase], self._variant)()

    def _key(self, phase: int, at: Shape) -> tuple[int, Shape]:
        return phase, tuple(at[label] for label in self._state_labels[phase])

    def _compute(self, step: Step, futures: list[Future], in_use: list[LoadedTile]) -> None:
        stage, states, tile = self._stage, self._states, self._stage.tiling.tile
        program = stage.program
        phase = program.phases[step.phase]
        padded = self._padded[step.phase]
        real = [min(program.sizes[x] - step.at[x] * tile[x], tile[x]) for x in padded]
        if math.prod(tile) > _ALWAYS_MASKED and all(n == tile[x] for n, x in zip(real, padded, strict=True)):
            padded, real = (), []
        own = ()
        if step.mirrored:
            own = states[self._key(step.phase, stage.opposite(step.at))]
        elif phase.stateful:
            own = states.pop(self._key(step.phase, step.at))
        keys = [self._key(child, step.at) for child in phase.children]
        before = tuple(states.pop(key, None) or self._init(key[0])() for key in keys)
        real_extents = np.array(real, np.int32) if real else None
        variant, spares = self._variant._replace(padded=padded, mirrored=step.mirrored), ()
        if phase.writes:
            self.drain(leave=min(stage.tiling.depth, _MOST_WRITES_BEHIND))
            if self._recycles[step.phase] and not compiler.gives_up_state(phase, variant, own):
                spares = self._spares_for(step.phase)
        if (kernel := self._kernels.get(which := (step.phase, padded, step.mirrored))) is None:
            with self._clock.spent_on("compiling"):
                arguments = own, before, spares, self._prefetcher.abstract_tiles(step.phase), real_extents
                kernel = self._kernels[which] = compiler.compiled_phase(
                    program, step.phase, variant, arguments
                )
        with self._clock.spent_on("waiting on reads"):
            tiles = [future.result() for future in futures]
        with self._clock.spent_on("kernels"):
            after, results = self._launch(step.phase, kernel, own, before, spares, tiles, real_extents)
        for loaded in in_use:
            loaded.release()
        for key, state in zip(keys, after, strict=True):
            if not (program.phases[key[0]].is_carry and stage.is_complete(key[0], step.at)):
                states[key] = state
        if results:
            submit = _at_once if self._one_step else self._writers.submit
            self._writes.append(submit(self._write, step, results, bool(spares)))
        if step.phase == 0:
            self._on_step()

    def _write(self, step: Step, results: tuple[jax.Array, ...], recycle: bool) -> None:
        tile = self._stage.tiling.tile
        for write, result in zip(self._stage.program.phases[step.phase].writes, results, strict=True):
            origin = tuple(0 if label is None else step.at[label] * tile[label] for label in write.labels)
            self._chunk_buffers[write.result].add(origin, jax.device_get(result))
        if recycle:
            self._spares[step.phase].append(results)
