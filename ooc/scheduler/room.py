"""How much memory a plan holds while each stage runs, and how much more lets its stages overlap."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import replace

from ooc.scheduler.plan import Plan
from ooc.scheduler.program import extents
from ooc.scheduler.stage import Stage

# Below this, handing a tile to a thread takes longer than reading or writing it (benchmark: small).
THREADED_BYTES = 2**16
# A checkpoint copies the values in memory, up to this much, so that the job need not wait for it.
MOST_IN_MEMORY_TO_COPY = 4 * 2**20
# The plan makes room for the first tiles of so many stages after the running one.
_STAGES_AHEAD = 2


def values_in_memory(plan: Plan) -> list[int]:
    """For each stage, the bytes of the intermediate results that are in memory while it runs."""
    changes = [0] * (len(plan.stages) + 1)
    for number, stage in enumerate(plan.stages):
        for value in (plan.values[slot] for slot in stage.slots):
            changes[number] += value.nbytes * value.in_memory
            changes[value.last_stage + 1] -= value.nbytes * value.in_memory
    return list(itertools.accumulate(changes[:-1]))


def memory_in_use(plan: Plan) -> list[int]:
    """For each stage, the most that the job holds while it runs, if nothing overlaps with it."""
    returned = sum(x.nbytes for x in plan.values[: plan.output_count] if not x.destination.stored)
    return [
        returned + held + plan.resumable * min(held, MOST_IN_MEMORY_TO_COPY) + stage.tiling.memory
        for stage, held in zip(plan.stages, values_in_memory(plan), strict=True)
    ]


def bytes_behind(plan: Plan, number: int) -> int | None:
    """What one write of a stage holds until it is done. None if none may outlast the stage."""
    stage, results, staging = plan.stages[number], 0, 0
    if plan.machine.device_memory is not None:
        return None
    for write in (write for phase in stage.program.phases for write in phase.writes):
        value, tile = plan.values[stage.slots[write.result]], extents(write.labels, stage.tiling.tile)
        chunk, itemsize = value.destination.chunk or tile, write.dtype.itemsize
        results += math.prod(tile) * itemsize
        if value.destination.stored and not value.in_memory:
            # Tiles that cut chunks are gathered first, in buffers that only their stage has room for.
            if any(n < size and n % side for n, side, size in zip(tile, chunk, value.shape, strict=True)):
                return None
            staging = max(staging, math.prod(chunk) * itemsize * (3 if value.destination.compressed else 1))
    return results + staging


def with_room_to_overlap(plan: Plan) -> Plan:
    """The plan with a peak that, where the budget allows, has room for reading ahead and writing behind."""
    if len(plan.stages) < 2 or plan.machine.parallel:
        return plan
    ahead = [_first_tiles(stage) for stage in plan.stages]
    wanted = [sum(ahead[number + 1 : number + 1 + _STAGES_AHEAD]) for number in range(len(ahead))]
    for number, stage in enumerate(plan.stages[:-1]):
        if stage.bytes_written >= THREADED_BYTES:
            # Writes get half of a stage's room.
            wanted[number + 1] += 2 * (bytes_behind(plan, number) or 0)
    if not any(wanted):
        return plan
    peak = max(map(operator.add, memory_in_use(plan), wanted))
    return replace(plan, peak_memory=max(plan.peak_memory, min(peak, plan.budget)))


def _first_tiles(stage: Stage) -> int:
    sizes = (
        math.prod(load.tile_shape(stage.tiling.tile)) * stage.inputs[load.input].dtype.itemsize
        for load, stored in zip(stage.program.phases[0].loads, stage.tiling.load_bytes, strict=False)
        if stored
    )
    return sum(nbytes for nbytes in sizes if nbytes >= THREADED_BYTES)
