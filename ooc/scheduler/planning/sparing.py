"""Leave part of the budget to a cache of inputs, where that gains a repeated job more than it loses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ooc.errors import MemoryBudgetError
from ooc.scheduler.machine import Machine
from ooc.scheduler.plan import Plan

# Each halving is one more search, and frees half as much as the one before.
_MOST_HALVINGS = 3


def sparing_plan(plan_for: Callable[[Machine], Plan], machine: Machine) -> Plan:
    """The plan for the whole budget, a half of it or less, whichever is quickest once the cache is full."""
    plain = replace(machine, has_cache=False)
    best = plan_for(plain)
    for halvings in range(1, _MOST_HALVINGS + 1):
        if _held_share(best, machine) == 1:
            break
        try:
            smaller = plan_for(replace(plain, memory=machine.memory >> halvings))
        except MemoryBudgetError:
            break
        if _repeated_score(smaller, machine) >= _repeated_score(best, machine):
            break
        best = smaller
    return replace(best, machine=machine)


def _held_share(plan: Plan, machine: Machine) -> float:
    inputs = {x for stage in plan.stages if stage.bytes_read for x in stage.inputs}
    return min((machine.memory - plan.peak_memory) / max(sum(x.nbytes for x in inputs), 1), 1)


def _repeated_score(plan: Plan, machine: Machine) -> float:
    reading = sum(
        seconds
        for stage in plan.stages
        for seconds, nbytes in zip(stage.tiling.load_seconds, stage.tiling.load_bytes, strict=True)
        if nbytes
    )
    return plan.score - reading * _held_share(plan, machine)
