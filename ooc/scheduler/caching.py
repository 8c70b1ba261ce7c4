"""What a plan asks of a `Cache`, and what it reads and holds with one."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import psutil

from ooc import graph
from ooc.cache import Cache, HeldTiles, Wish, lent, shares
from ooc.scheduler.plan import Plan
from ooc.scheduler.program import Load
from ooc.scheduler.reading.scattered import prepares
from ooc.scheduler.stage import Stage

# A tile's array, its position and its alignment take this much besides its values.
_BYTES_PER_TILE = 512
# Values in memory, such as positions, are hashed in each job. Above this share, reading again is as quick.
_HASHED_SHARE = 8
# A process may take 350 MiB beside the budget, and one job can add 50 MiB to what it holds for good.
_UNCROWDED_BYTES = 300 * 2**20
# Compiled code and the allocator's leavings explain no greater excess than the first: the rest is the
# user's own. A cache with less room than the second would give back too little to matter.
_MOST_CEDED_BYTES, _LEAST_ROOM_TO_CEDE = 2**27, 2**25


def tiles_key(stage: Stage, load: Load) -> Hashable:
    """Equal for loads that cut the same values into the same tiles, in any job."""
    tile = stage.tiling.tile
    return stage.inputs[load.input].digest, load.tile_shape(tile), load.strides(tile)


def _stored_loads(stage: Stage) -> Iterator[tuple[int, Load]]:
    loads = (load for phase in stage.program.phases for load in phase.loads)
    if not prepares(stage):
        yield from ((i, load) for i, load in enumerate(loads) if stage.tiling.load_bytes[i])


def _wishes(plan: Plan) -> dict[Hashable, Wish]:
    """Those that save most time for each byte come first."""
    wishes: dict[Hashable, Wish] = {}
    seconds: Counter[Hashable] = Counter()
    fingerprint = functools.cache(lambda reader: reader.fingerprint())
    for stage in plan.stages:
        for i, load in _stored_loads(stage):
            node, key = stage.inputs[load.input], tiles_key(stage, load)
            readers = graph.readers([node])
            hashed = sum(math.prod(reader.shape) for reader in readers if not reader.layout.stored)
            # A spill has no fingerprint, nor has an array whose changes could not be noticed.
            if hashed * _HASHED_SHARE > node.size or not all(map(fingerprint, readers)):
                continue
            wishes[key] = Wish(
                tiles=math.prod(stage.counts[x] for x in load.labels if x is not None),
                tile_bytes=math.prod(load.tile_shape(stage.tiling.tile)) * node.dtype.itemsize
                + _BYTES_PER_TILE,
                versions=frozenset((reader.name, fingerprint(reader)) for reader in readers),
            )
            seconds[key] += stage.tiling.load_seconds[i]  # type: ignore[assignment]
    return dict(sorted(wishes.items(), key=lambda x: -seconds[x[0]] / (x[1].tiles * x[1].tile_bytes)))


def _room(plan: Plan, cache: Cache) -> int:
    """What the plan leaves of the budget, less what the rest of the process has outgrown its allowance by.

    Without a cache, that unused part of the budget is what absorbs the growth of a long process.
    """
    room = plan.budget - plan.peak_memory
    if room < _LEAST_ROOM_TO_CEDE:
        return room
    excess = psutil.Process().memory_info().rss - cache.nbytes - _UNCROWDED_BYTES
    return room - max(min(excess, room // 2, _MOST_CEDED_BYTES), 0)


def borrowed(plan: Plan, cache: Cache | None) -> AbstractContextManager[dict[Hashable, HeldTiles]]:
    """The tiles that the job may use and add to, by `tiles_key`."""
    if cache is None:
        return nullcontext({})
    # Tasks that run apart take no tiles from it, but it has to make room for them all the same.
    return lent(cache, {} if plan.machine.parallel else _wishes(plan), _room(plan, cache))


def with_cache(plan: Plan, cache: Cache | None) -> Plan:
    """The plan with what it would read and hold if it ran now."""
    if cache is None:
        return plan
    wishes = {} if plan.machine.parallel else _wishes(plan)
    divided = shares(cache, wishes, _room(plan, cache))
    unfilled = {key: share.after - share.before for key, share in divided.items()}
    stages = []
    for stage in plan.stages:
        load_bytes = list(stage.tiling.load_bytes)
        for i, load in _stored_loads(stage):
            if (key := tiles_key(stage, load)) in wishes:
                # The first load to need a tile that is to be held reads it, and does so once.
                once = unfilled.pop(key, 0) / max(stage.tiling.load_passes[i], 1)
                tiles = wishes[key].tiles
                load_bytes[i] = round(load_bytes[i] * (tiles - divided[key].after + once) / tiles)
        checking = round(stage.checking_bytes * sum(load_bytes) / max(sum(stage.tiling.load_bytes), 1))
        tiling = replace(stage.tiling, load_bytes=tuple(load_bytes))
        stages.append(
            replace(stage, tiling=tiling, checking_bytes=checking if wishes else stage.checking_bytes)
        )
    held = sum(share.after * share.wish.tile_bytes for share in divided.values())
    return replace(plan, stages=tuple(stages), peak_memory=plan.peak_memory + held)
