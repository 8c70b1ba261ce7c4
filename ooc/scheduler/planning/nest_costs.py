"""Price one nest of loops: which tiles stay in memory, how often the others are read, and the peak.

With `order` (i, j, k) the nest is: panels of i, of j, of k, then the tiles of a panel along i, j, k.
A level is a depth in that nest. Holding a load at a level keeps every tile of it that the loops from
there inwards visit, so that only the loops outside read it again.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ooc.blocks.boxes import Shape, ceil_div
from ooc.scheduler import machine
from ooc.scheduler.planning.tile_costs import LoadCost, Problem, TileCosts
from ooc.scheduler.program import Phase
from ooc.scheduler.tiling import Tiling

# Points to resume from: the fewest that a long job must have, and how many are worth having.
FEWEST_POINTS = 8
_WANTED_POINTS = 16
_LONG_SECONDS = 0.5
_FEW_POINTS_PENALTY, _FEW_POINTS_PENALTY_IF_SHORT = 1.2, 1.005
# A job of this length is as likely as not to be interrupted, and so may take twice as long to be resumable.
_UNINTERRUPTED_SECONDS = 3600
_WRITERS = 2
_LOCAL_READERS = 4


class _Hold(NamedTuple):
    tiles: int
    passes: int


class Nest:
    def __init__(
        self, problem: Problem, costs: TileCosts, order: tuple[int, ...], panel: Shape, depth: int
    ) -> None:
        self.problem, self.costs, self.order, self.panel, self.depth = problem, costs, order, panel, depth
        self.panels = tuple(map(ceil_div, costs.counts, panel))
        self.trips = [self.panels[label] for label in order] + [panel[label] for label in order]
        self.separate = problem.machine.device_memory is not None
        program = problem.program
        self.task_loops = len(program.parallel)
        self.tasks = self._halved(math.prod(self.trips[: self.task_loops]), program.parallel, self.panels)
        self.states = [
            size and size * self._live_states(phase)
            for phase, size in zip(program.phases, costs.state_bytes, strict=True)
        ]

    def _halved(self, count: int, labels: frozenset[int], along: Shape) -> int:
        mirror = self.problem.program.mirror
        return (
            count // along[mirror[0]] * (along[mirror[0]] + 1) // 2
            if mirror and mirror[0] in labels
            else count
        )

    def _first(self, labels: frozenset[int], level: int) -> int:
        """The first loop from `level` inwards that runs over one of `labels`."""
        count = len(self.order)
        while level < 2 * count and not (self.trips[level] > 1 and self.order[level % count] in labels):
            level += 1
        return level

    def _live(self, labels: frozenset[int], level: int) -> int:
        tiles, count = 1, len(self.order)
        for i, label in enumerate(self.order):
            if label in labels and i + count >= level:
                tiles *= self.costs.counts[label] if i >= level else self.panel[label]
        return tiles

    def _live_states(self, phase: Phase) -> int:
        program = self.problem.program
        live = self._live(phase.labels, self._first(program.folded(phase), 0))
        return min(2 * live, self._live(phase.labels, 0)) if program.keeps_both_triangles(phase) else live

    def _hold(self, load: LoadCost, level: int) -> _Hold:
        passes = math.prod(self.trips[i] for i in range(level) if self.order[i] in load.lacks)
        return _Hold(self._live(load.labels, self._first(load.lacks, level)), passes)

    def _level(self, level: int) -> int:
        # Another worker may get the next task, so nothing is held across tasks.
        return max(level, self.task_loops) if self.problem.machine.parallel else level

    def _threads(self) -> tuple[int, int]:
        remote = any(source.remote for source in self.problem.inputs)
        readers = min(self.depth, machine.REMOTE_REQUESTS if remote else _LOCAL_READERS)
        return readers, min(self.depth, _WRITERS)

    def _chunk_buffer_bytes(self) -> int:
        """Chunks that are partly computed at one time."""
        total, program = 0, self.problem.program
        for write, destination in self.problem.writes:
            chunks = {
                label: n
                for label, n in zip(write.labels, destination.chunk or (), strict=False)
                if label is not None
            }
            elements, cut = 1, False
            for label in sorted(chunks, key=lambda x: self.order.index(x) if x in self.order else -1):
                tile, chunk = self.costs.tile[label], chunks[label]
                length = tile * self.panel[label] if cut else tile
                if self.costs.counts[label] > 1 and tile % chunk:
                    length = length if cut else tile * self.costs.least_panel[label]
                    cut = True
                elements *= min(length, program.sizes[label])
            total += cut * elements * write.dtype.itemsize * (2 if program.mirror else 1)
        return total

    def _returned_bytes(self) -> int:
        """Results that a cluster's worker holds for the client: those of a task, and of the one before."""
        program, total = self.problem.program, 0
        for write, destination in () if self.problem.machine.local else self.problem.writes:
            if not destination.stored:
                sides = (
                    min(self.costs.tile[x] * self.panel[x], program.sizes[x])
                    if x in program.parallel
                    else program.sizes[x]
                    for x in write.labels
                    if x is not None
                )
                total += math.prod(sides) * write.dtype.itemsize
        return 2 * total * (2 if program.mirror else 1)

    def _memory(self, held: list[_Hold], host_held: list[_Hold], snapshot: int) -> tuple[int, int]:
        """Bytes on the host and on a separate device."""
        costs, (readers, writers) = self.costs, self._threads()

        def buffers(holds: list[_Hold]) -> int:
            return sum(
                load.nbytes * min(hold.tiles + self.depth, load.tiles * max(hold.passes, 1))
                for load, hold in zip(costs.loads, holds, strict=True)
                if not load.is_twin
            )

        steps = math.prod(costs.counts)
        on_device = buffers(held) + sum(self.states) + costs.kernel_bytes
        on_device += costs.written_bytes * min(min(self.depth, _WRITERS + 1) + 1, steps)
        reading = min(readers, steps) * max((load.cost.workspace for load in costs.loads), default=0)
        on_host = reading + writers * costs.staging_bytes + self._chunk_buffer_bytes() + snapshot
        on_host += self._returned_bytes()
        if self.separate:
            return on_host + buffers(host_held) + writers * costs.written_bytes, on_device
        return on_host + on_device, 0

    def _fits(self, memory: tuple[int, int]) -> bool:
        hardware = self.problem.machine
        return memory[0] <= hardware.memory and memory[1] <= (hardware.device_memory or 0)

    def _base_holds(self, level: int) -> tuple[list[_Hold], list[_Hold]]:
        held = [self._hold(load, self._level(level)) for load in self.costs.loads]
        return held, [_Hold(1, hold.passes) for hold in held] if self.separate else held

    def least_memory(self, level: int) -> tuple[int, int]:
        return self._memory(*self._base_holds(level), 0)

    def fits(self, level: int) -> bool:
        return self._fits(self.least_memory(level))

    def _parts(self) -> tuple[int, int]:
        """How many parts to split each panel into, and the bytes of state that outlive a part."""
        problem, workers = self.problem, self.problem.machine.workers
        wanted = max(_WANTED_POINTS if problem.resumable else 1, 4 * workers if workers > 1 else 1)
        if self.task_loops == len(self.order) or self.tasks >= wanted // 2:
            return 1, 0
        split = self.order[self.task_loops]
        open_phases = problem.program.open_phases(split)
        apart = problem.machine.parallel
        if apart and any(problem.program.phases[i].is_carry for i in open_phases):
            return 1, 0
        parts = min(ceil_div(wanted, self.tasks), self.panels[split])
        return parts, sum(self.states[i] for i in open_phases) * (3 if apart else 1) if parts > 1 else 0

    def priced(self, level: int) -> Tiling | None:
        """The nest with every load held at `level`, and further out where memory is left."""
        held, host_held = self._base_holds(level)
        parts, snapshot = self._parts()
        if not self._fits(self._memory(held, host_held, snapshot)):
            parts, snapshot = 1, 0
            if not self._fits(self._memory(held, host_held, 0)):
                return None
        loads = self.costs.loads
        for holds in (held, host_held) if self.separate else (held,):
            repeated = [i for i, load in enumerate(loads) if held[i].passes > 1 and not load.is_twin]
            for i in sorted(repeated, key=lambda i: -loads[i].cost.seconds * holds[i].passes):
                inner = holds[i]
                for outer in dict.fromkeys(self._level(outer) for outer in range(level)):
                    holds[i] = self._hold(loads[i], outer)
                    if holds[i].passes < min(inner.passes, held[i].passes + (holds is held)) and self._fits(
                        self._memory(held, host_held, snapshot)
                    ):
                        break
                    holds[i] = inner
        transfers = self._passes([hold.passes for hold in held])
        reads = self._passes([min(a.passes, b.passes) for a, b in zip(held, host_held, strict=True)])
        load_seconds = tuple(load.cost.seconds * n for load, n in zip(loads, reads, strict=True))
        crossing = self.separate * sum(
            load.nbytes * load.tiles * n for load, n in zip(loads, transfers, strict=True)
        )
        seconds = self.costs.seconds + sum(load_seconds) + crossing * machine.TRANSFER_SECONDS_PER_BYTE
        reread = sum(load.cost.stored_bytes * max(n - 1, 0) for load, n in zip(loads, reads, strict=True))
        seconds += reread * machine.REREAD_SECONDS_PER_BYTE
        parts, seconds = min(
            ((n, self._with_points(seconds, n, snapshot)) for n in dict.fromkeys((parts, 1))),
            key=lambda x: x[1],
        )
        memory, device_memory = self._memory(held, host_held, snapshot if parts > 1 else 0)
        return Tiling(
            self.costs.tile,
            self.panel,
            self.order,
            parts,
            tuple(hold.tiles for hold in held),
            tuple(hold.tiles for hold in host_held),
            self.depth,
            *self._threads(),
            self.tasks * parts,
            seconds,
            memory,
            device_memory,
            tuple(reads),
            load_seconds,
            tuple(round(load.cost.stored_bytes * n) for load, n in zip(loads, reads, strict=True)),
            round(crossing),
        )

    def _with_points(self, seconds: float, parts: int, snapshot: int) -> float:
        tasks, workers, steps = self.tasks * parts, self.problem.machine.workers, math.prod(self.costs.counts)
        long = seconds > _LONG_SECONDS or steps >= 8 * FEWEST_POINTS
        if parts > 1:
            seconds += tasks * snapshot * machine.WRITE_SECONDS_PER_BYTE / 4
        if self.problem.resumable and tasks < FEWEST_POINTS and (long or steps >= 2 * FEWEST_POINTS):
            risk = min(seconds / _UNINTERRUPTED_SECONDS, FEWEST_POINTS)
            seconds *= _FEW_POINTS_PENALTY + risk if long else _FEW_POINTS_PENALTY_IF_SHORT
        if workers == 1:
            return seconds
        # Panels at the edge and on a diagonal are short, so it is the longest task that others wait for.
        program = self.problem.program
        longest = math.prod(self.panel[x] / self.costs.counts[x] for x in program.parallel) / parts
        longest *= 2 if program.mirror and program.mirror[0] in program.parallel and self.tasks > 1 else 1
        return seconds * min(ceil_div(tasks, workers) * longest, (1 + longest * (workers - 1)) / workers)

    def _passes(self, passes: list[int]) -> list[float]:
        """How often each load is read, allowing for twins and for the triangle of a symmetric stage."""
        program, loads = self.problem.program, self.costs.loads
        counts: list[float] = [0 if load.is_twin else n for load, n in zip(loads, passes, strict=True)]
        if program.mirror:
            i, j = program.mirror
            first = loads[: len(program.phases[0].loads)]
            rows = {load.family for load in first if i in load.labels and j not in load.labels}
            for n, load in enumerate(first):
                if counts[n] and (i in load.labels) != (j in load.labels):
                    # On the diagonal the tiles of the columns are those of the rows.
                    counts[n] = (counts[n] + 1) / 2 - (j in load.labels and load.family in rows)
        return counts
