"""Run a plan's stages on one device so that they overlap.

While one stage computes, the kernels of later ones are compiled, their first tiles are read, and the last
results of earlier ones are written. What that holds has to fit in the running stage's *room*: the plan's
peak, less what the stage and the values in memory take. Idle buffers get what is left of it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ooc import graph
from ooc.blocks.sink import Sink
from ooc.graph import Node
from ooc.scheduler import room
from ooc.scheduler.plan import Plan
from ooc.scheduler.reading.costs import profile, read_cost
from ooc.scheduler.reading.scattered import prepares
from ooc.scheduler.runtime import platforms
from ooc.scheduler.runtime.prefetch import Feed, Prefetcher
from ooc.scheduler.runtime.stage_kernels import StageKernels
from ooc.scheduler.runtime.stream import Clock, Stream
from ooc.scheduler.runtime.workshop import Workshop
from ooc.scheduler.stage import EarlierResult, Stage, bound_input

# The cache of kernels has room for this many besides those that the job has used.
_MOST_KERNELS_AHEAD = 16
# Reading goes on to a further stage while less than this waits. More would only push it out of the
# processor's cache (benchmark: gpt2).
_ENOUGH_AHEAD, _MOST_STAGES_AHEAD = 2**24, 8
# So much may outlast its stage unplanned: tiles that JAX has yet to let go, and what the allocator keeps.
_UNRETURNED_BYTES, _UNTRIMMED_BYTES = 2**24, 2**25
# A process that holds this much for good has little left of the 350 MiB that it may take beside the budget.
_CROWDED_BYTES, _UNTRIMMED_WHEN_CROWDED = 280 * 2**20, 2**23


@dataclass
class _Coming:
    """A stage that has not begun."""

    prefetcher: Prefetcher
    unread: list[Feed]
    tile_bytes: int = 0
    workspaces: list[int] = field(default_factory=list)


class _WriteBehind(NamedTuple):
    future: Future
    slots: Collection[int]
    nbytes: int


class Overlap:
    def __init__(
        self, plan: Plan, first: int, workshop: Workshop, clock: Clock, begun: Callable[[int], Node | None]
    ) -> None:
        """It starts at stage `first`. `begun` gives the value in a slot, if an earlier stage made it."""
        self._plan, self._number, self._clock, self._begun = plan, first, clock, begun
        self._workshop = workshop
        cached_bytes = sum(held.limit * held.wish.tile_bytes for held in workshop.cached.values())
        # What a cache leaves although it could use more has gone to the rest of the process.
        is_full = any(held.limit < held.wish.tiles for held in workshop.cached.values())
        self._unplanned_bytes = 0 if is_full else plan.budget - plan.peak_memory - cached_bytes
        self._rooms = [plan.peak_memory - used for used in room.memory_in_use(plan)]
        self._kernels: deque[StageKernels] = deque()
        self._coming: dict[int, _Coming] = {}
        self._writes: deque[_WriteBehind] = deque()
        self._trimmed_at = (
            platforms.resident_bytes() if plan.peak_memory >= platforms.WORTH_RETURNING else None
        )

    @contextmanager
    def stream(self, stage: Stage, sinks: Sequence[Sink], on_step: Callable[[], None]) -> Iterator[Stream]:
        """For the next stage, bound. Its last writes may be left in `pending_writes`."""
        number, workshop = self._number, self._workshop
        self._compile_ahead()
        coming = self._coming.pop(number, None)
        prefetcher = coming.prefetcher if coming else Prefetcher(stage, workshop)
        prefetcher.begin(stage, compiling=bool(workshop.compiling))
        spare = self._rooms[number] - self._bytes_ahead(number)
        # Half is left for reading further ahead.
        while self._writes and (self._writes[0].future.done() or self._bytes_behind() > spare // 2):
            self._await_oldest_write()
        workshop.buffers.shrink(spare - self._bytes_behind())
        kernels = self._kernels.popleft()
        with Stream(
            stage, sinks, workshop, self._clock, on_step, kernels, prefetcher, self._read_ahead
        ) as stream:
            yield stream
            if (nbytes := room.bytes_behind(self._plan, number)) is None:
                stream.drain()
            else:
                self._writes.extend(_WriteBehind(x, stage.slots, nbytes) for x in stream.pending_writes())
        self._number += 1
        last = self._number == len(self._plan.stages)
        if last:
            workshop.buffers.shrink(0)
        workshop.buffers.await_loans(0 if last else _UNRETURNED_BYTES)
        self._trim(last)

    def pending_writes(self) -> list[Future]:
        return [write.future for write in self._writes]

    def await_writes(self, slots: Collection[int]) -> None:
        while any(slot in slots for write in self._writes for slot in write.slots):
            self._await_oldest_write()

    def close(self) -> None:
        try:
            self._workshop.close()
        finally:
            # A traceback would otherwise keep their buffers alive.
            for coming in self._coming.values():
                coming.prefetcher.close()
            self._workshop.buffers.shrink(0)

    def _await_oldest_write(self) -> None:
        with self._clock.spent_on("waiting on writes"):
            self._writes.popleft().future.result()

    def _bytes_behind(self) -> int:
        return sum(write.nbytes for write in self._writes)

    def _bytes_ahead(self, number: int) -> int:
        """What is held, while stage `number` runs, for the stages after it."""
        return sum(
            coming.tile_bytes + sum(sorted(coming.workspaces)[-self._plan.stages[later].tiling.readers :])
            for later, coming in self._coming.items()
            if later > number
        )

    def _compile_ahead(self) -> None:
        stages, kernels = self._plan.stages, self._kernels
        while (number := self._number + len(kernels)) < len(stages) and (
            not kernels or len(self._workshop.compiling) < _MOST_KERNELS_AHEAD
        ):
            kernels.append(StageKernels(stages[number], self._workshop))
            kernels[-1].compile_ahead()

    def _read_ahead(self) -> None:
        """Start on the first tiles of later stages, once the running one has asked for all of its own."""
        now, stages = self._number, self._plan.stages
        for later in range(now + 1, min(now + 1 + _MOST_STAGES_AHEAD, len(stages))):
            if sum(x.tile_bytes for number, x in self._coming.items() if number < later) >= _ENOUGH_AHEAD:
                break
            if not self._read_first_tiles(later):
                break
        self._workshop.buffers.shrink(self._rooms[now] - self._bytes_ahead(now) - self._bytes_behind())

    def _read_first_tiles(self, later: int) -> bool:
        """Whether there was room for all that can be read yet."""
        stage, now = self._plan.stages[later], self._number
        if later not in self._coming:
            if prepares(stage):
                # Its tiles come from what is prepared, which also takes the memory that they would wait in.
                return False
            if not any(stage.tiling.load_bytes):
                return True
            prefetcher = Prefetcher(stage, self._workshop)
            self._coming[later] = _Coming(prefetcher, prefetcher.slow_feeds())
        coming = self._coming[later]
        if not coming.unread:
            return True
        rooms = [self._rooms[number] - self._bytes_ahead(number) for number in range(now, later)]
        spare = min(rooms[0] - self._bytes_behind(), *rooms)
        for feed in list(coming.unread):
            if (node := self._readable(feed.node)) is None:
                continue
            nbytes = math.prod(feed.shape) * node.dtype.itemsize
            workspace = read_cost(profile(node), feed.shape, self._plan.machine.rates).workspace
            threads = sorted(coming.workspaces)[-stage.tiling.readers :]
            more = max(workspace - threads[0], 0) if len(threads) == stage.tiling.readers else workspace
            if (spare := spare - nbytes - more) < 0:
                return False
            coming.prefetcher.read_first_tile(feed, node)
            coming.unread.remove(feed)
            coming.tile_bytes += nbytes
            coming.workspaces.append(workspace)
        return True

    def _readable(self, node: Node) -> Node | None:
        """`node` bound, unless it needs a value that is not complete."""
        values: dict[int, Node] = {}
        for slot in (reader.slot for reader in graph.readers([node]) if isinstance(reader, EarlierResult)):
            if any(slot in write.slots for write in self._writes) or (source := self._begun(slot)) is None:
                return None
            values[slot] = source
        return bound_input(node, values)

    def _trim(self, last: bool) -> None:
        """Have the allocator return what XLA has freed, but not after every stage: it is wanted again."""
        if self._plan.peak_memory < platforms.WORTH_RETURNING:
            return
        resident = platforms.resident_bytes()
        if not last and resident is not None and self._trimmed_at is not None:
            # What the process may have grown by, if the coming stage finds none of its memory ready.
            held = (
                self._plan.peak_memory
                - self._rooms[self._number]
                - self._plan.stages[self._number].tiling.memory
            )
            in_use = held + self._workshop.buffers.idle_bytes + self._bytes_ahead(self._number - 1)
            slack = _UNTRIMMED_BYTES if self._trimmed_at < _CROWDED_BYTES else _UNTRIMMED_WHEN_CROWDED
            if resident - self._trimmed_at - in_use <= slack + self._unplanned_bytes:
                return
            platforms.return_freed_memory()
            # What is left has been taken for good, as by compiled code.
            self._trimmed_at = max(self._trimmed_at, (platforms.resident_bytes() or 0) - in_use)
        else:
            platforms.return_freed_memory()
