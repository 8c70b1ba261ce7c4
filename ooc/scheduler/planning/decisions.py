"""Write down what the planner decided, and make the same plan again from that, with no search.

A checkpoint says "stage 2, after 40 tasks", which means something only under the plan that made it. So it
holds the decisions too: the cuts and merges that gave the stages, each stage's tile, panel, order and
parts, and where each value went. A job then resumes whatever the planner would choose today. The rest
is worked out again for the present machine: which tiles are kept, how far reading runs ahead, and the
routes, of which another may round differently.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from ooc import graph
from ooc.graph import Node
from ooc.kernel import Fold, Kernel, Scan, Tile, numpy_semantics
from ooc.scheduler.domain import FULL
from ooc.scheduler.fusion.cuts import fuse_as_before
from ooc.scheduler.fusion.pushdown import Limits, push_down
from ooc.scheduler.fusion.runs import Runs
from ooc.scheduler.machine import Machine
from ooc.scheduler.plan import Destination, Output, Plan
from ooc.scheduler.planning.builder import PlanBuilder
from ooc.scheduler.planning.search import tiling_with
from ooc.scheduler.program import Call
from ooc.scheduler.stage import Stage
from ooc.units import format_bytes

# Raise this when the same decisions come to mean other work: another order of tasks or steps in
# `stage.py`, or another meaning of a saved state that `_state_version` cannot see.
_VERSION = 1
_OTHER_RELEASE = (
    "it was left by a release of ooc that divides the job or keeps its running totals differently"
)


class CannotRestoreError(Exception):
    """Its text completes "Starting afresh, because ..."."""


def decisions_of(plan: Plan, nodes: Sequence[Node]) -> dict[str, Any]:
    """For JSON. `nodes` are those that the plan was made for."""
    return {
        "version": _VERSION,
        "pushdown": plan.pushdown,
        "graph": graph.structure_digest(push_down(nodes, plan.pushdown)),
        "parallel": plan.machine.parallel,
        "cuts": plan.cuts,
        "lane bytes": plan.lane_bytes,
        "values": [{"in memory": value.in_memory, **vars(value.destination)} for value in plan.values],
        "stages": [
            {
                "merges": stage.merges,
                "unsplit": stage.unsplit,
                "one triangle": stage.program.domain != FULL,
                "loops": [stage.tiling.tile, stage.tiling.panel, stage.tiling.order, stage.tiling.parts],
                "meaning": _meaning(stage),
            }
            for stage in plan.stages
        ],
    }


def plan_from(
    decisions: Mapping[str, Any], nodes: Sequence[Node], outputs: Sequence[Output], machine: Machine
) -> Plan:
    if decisions["version"] != _VERSION:
        raise CannotRestoreError(_OTHER_RELEASE)
    limits = Limits(*decisions["pushdown"])
    pushed = push_down(nodes, limits)
    if decisions["graph"] != graph.structure_digest(pushed):
        raise CannotRestoreError(_OTHER_RELEASE)
    if decisions["parallel"] != machine.parallel:
        raise CannotRestoreError(
            "one run had several workers and the other did not, so they add up differently"
        )
    runs = Runs(pushed, machine, limits.resident_bytes)
    fusion = fuse_as_before(
        runs, decisions["cuts"], decisions["lane bytes"], [stage["merges"] for stage in decisions["stages"]]
    )
    if fusion is None:
        raise CannotRestoreError(_OTHER_RELEASE)
    builder = PlanBuilder(fusion, outputs, machine, resumable=True)
    for draft, stage in zip(fusion.drafts, decisions["stages"], strict=True):
        destinations, unsplit = [], frozenset(stage["unsplit"])
        for result in draft.results:
            value = decisions["values"][result.slot]
            chunk = None if value["chunk"] is None else tuple(value["chunk"])
            destinations.append(Destination(chunk, value["stored"], value["flat"], value["compressed"]))
            if value["in memory"]:
                builder.keep_in_memory(result.slot)
        problem, inputs = builder.problem(draft, destinations, unsplit)
        if not stage["one triangle"]:
            problem = replace(problem, program=replace(problem.program, domain=FULL))
        tile, panel, order, parts = stage["loops"]
        if not (tiling := tiling_with(problem, tuple(tile), tuple(panel), tuple(order), parts)):
            on_device = (
                f", with {format_bytes(machine.device_memory)} on the device" if machine.device_memory else ""
            )
            raise CannotRestoreError(
                f"its panels no longer fit: the budget is now {format_bytes(machine.memory)}{on_device}"
            )
        builder.add(draft, destinations, unsplit, problem, inputs, tiling)
    plan = builder.plan(limits)
    if list(map(_meaning, plan.stages)) != [stage["meaning"] for stage in decisions["stages"]]:
        raise CannotRestoreError(_OTHER_RELEASE)
    return plan


def _meaning(stage: Stage) -> str:
    """A digest of what the stage's labels, phases and saved states stand for."""

    def described(call: Call) -> tuple:
        return call.identity, call.args, call.binding, call.labels, *call.windows

    def version(call: Call) -> bytes:
        tile = call.tile(stage.tiling.tile, "cpu", "highest")
        return _state_version(call.kernel, tile.labels, tile.dtypes, tile.sizes, tile.ndim, tile.scanned)

    phases = [
        (
            sorted(phase.labels),
            phase.parent,
            [load.labels for load in phase.loads],
            list(map(described, phase.calls)),
            [(described(call), version(call)) for call in phase.stateful],
            [(write.result, write.value, write.labels) for write in phase.writes],
        )
        for phase in stage.program.phases
    ]
    return graph.digest_of(stage.program.sizes, stage.program.domain.tied or None, stage.slots, phases).hex()


@functools.lru_cache(maxsize=256)
def _state_version(kernel: Kernel, *fields: Any) -> bytes:
    """A digest of the code that gives a state its meaning, so that nobody has to remember to raise a number.

    For a fold that is how a state starts, is combined and becomes a result. Its step is left out: a
    faster step, or another route, can carry on from the same state.
    """
    tile = Tile(*fields)

    def use_state(*operands: jax.Array) -> Any:
        if isinstance(kernel, Scan):
            return kernel.step(tile, kernel.init(tile), *operands)
        assert isinstance(kernel, Fold)
        state = kernel.init(tile)
        return state, kernel.finish(tile, kernel.combine(state, kernel.init(tile)))

    shapes = [jax.ShapeDtypeStruct(tile.operand_shape(i), dtype) for i, dtype in enumerate(tile.dtypes)]
    with numpy_semantics():
        traced = jax.make_jaxpr(use_state)(*shapes)
    return graph.digest_of(str(traced), [repr(constant) for constant in traced.consts])
