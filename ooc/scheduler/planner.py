"""Make the plan of a job: fuse, place each value, tile each stage, and retreat where that does not fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.blocks.reader import Layout
from ooc.graph import Apply, Gather, Node
from ooc.options import Options
from ooc.scheduler.assembly import assemble
from ooc.scheduler.chunking import LARGEST_CHUNK, default_chunks, spill_chunks
from ooc.scheduler.executors import machine_for
from ooc.scheduler.fusion import Fusion, Merge, fuse
from ooc.scheduler.loops import Tiling
from ooc.scheduler.machine import READ_SECONDS_PER_BYTE, Machine
from ooc.scheduler.plan import Output, Plan, Value
from ooc.scheduler.pushdown import push_down
from ooc.scheduler.read_costs import profile
from ooc.scheduler.refusal import DoesNotFitError, refusal
from ooc.scheduler.sketch import Sketch
from ooc.scheduler.stage import Pending, Stage
from ooc.scheduler.structure import Structure, extents
from ooc.scheduler.tile_costs import Problem, Target
from ooc.scheduler.tiling import choose_tiling

# Intermediate results stay in memory within this share of the budget. A resumable job writes them
# with every checkpoint and a cluster sends them to every worker, so those keep few.
_HELD_SHARE = 8
_MOST_HELD_TO_COPY = 4 * 2**20
# An output is small when its stage reads an input this many times larger.
_SMALL_OUTPUT = 16
# A default chunk takes no more than this share of the budget.
_CHUNK_SHARE = 8
_IN_MEMORY = Output("memory")


def make_plan(
    nodes: Sequence[Node],
    outputs: Sequence[Output],
    options: Options,
    *,
    resumable: bool = False,
    machine: Machine | None = None,
) -> Plan:
    machine = machine or machine_for(options)
    job = _Job(push_down(nodes), outputs, resumable)
    try:
        return job.plan(machine)
    except DoesNotFitError as error:
        raise refusal(job.feasible, machine, job.nodes, outputs, error.sketch) from None


class _Job:
    def __init__(self, nodes: list[Node], outputs: Sequence[Output], resumable: bool) -> None:
        self.nodes, self.outputs, self.resumable = nodes, outputs, resumable
        self.fusion = fuse(nodes)

    def plan(self, machine: Machine) -> Plan:
        plan, fusion = self.feasible(machine)
        if any(made.widened for made in fusion.sketches):
            with suppress(DoesNotFitError):
                apart = fuse(self.nodes, merge="strictly")
                if (other := self._priced(apart, machine, {})).seconds < plan.seconds * 0.7:
                    plan, fusion = other, apart
        if wanted := _badly_laid_out(plan, fusion):
            with suppress(DoesNotFitError):
                other = self._priced(fuse(self.nodes, {*fusion.kept, *wanted}), machine, wanted)
                moved, other_moved = (p.bytes_read + p.bytes_written for p in (plan, other))
                if other.seconds < plan.seconds * 0.9 or other_moved < moved * 0.8:
                    return other
        return plan

    def feasible(self, machine: Machine) -> tuple[Plan, Fusion]:
        """A plan that fits, with less fused where it has to be."""
        fusion, cuts = self.fusion, set[Node]()
        merge: Merge = "widely"
        while True:
            try:
                return self._priced(fusion, machine, {}), fusion
            except DoesNotFitError as error:
                if error.sketch is None:
                    raise
                if len(error.sketch.results) > 1:
                    merge = "strictly" if error.sketch.widened else "never"
                else:
                    costly = {term.node for made in fusion.sketches for term in made.costly_terms()}
                    operands = {
                        graph.unview(x)[0] for term in error.sketch.costly_terms() for x in term.node.operands
                    }
                    more = (costly | {x for x in operands if isinstance(x, Apply)}) - cuts
                    if not more:
                        raise
                    cuts |= more
                fusion = fuse(self.nodes, cuts, merge=merge)

    def _priced(self, fusion: Fusion, machine: Machine, wanted: dict[Node, Shape]) -> Plan:
        count, budget = len(self.outputs), machine.memory
        resident = machine.local * sum(
            x.nbytes for x, out in zip(self.nodes, self.outputs, strict=True) if out == _IN_MEMORY
        )
        if resident > budget:
            raise DoesNotFitError(None)
        copies = 2 if self.resumable else 1
        room = (budget - resident) // _HELD_SHARE // copies
        if self.resumable or not machine.local:
            room = min(room, _MOST_HELD_TO_COPY)
        last_use = {slot: number for number, needs in enumerate(fusion.needs) for slot in needs}
        held: dict[int, int] = {}
        known: dict[Node, Node] = {}
        values: dict[int, Value] = {}
        stages, peak = [], resident
        for number, made in enumerate(fusion.sketches):
            outputs = {r.slot: self.outputs[r.slot] if r.slot < count else None for r in made.results}
            for slot, output in outputs.items():
                node = fusion.values[slot]
                if sum(held.values()) + node.nbytes <= room and (
                    not output or _is_small(node, output, made, room)
                ):
                    held[slot] = node.nbytes
            reserved = resident + sum(held.values()) * copies
            own = replace(machine, memory=(budget - reserved) // machine.sharers)
            chunk_limit = min(
                LARGEST_CHUNK, budget // machine.sharers // (_CHUNK_SHARE + 2 * len(outputs) - 2)
            )
            kinds = [_IN_MEMORY if slot in held else output for slot, output in outputs.items()]
            stage, targets = self._stage(made, known, kinds, own, chunk_limit)
            for result, target in zip(made.results, targets, strict=True):
                slot, node = result.slot, fusion.values[result.slot]
                if slot in held:
                    target = _target(
                        outputs[slot] or _IN_MEMORY, node.shape, node.dtype.itemsize, chunk_limit
                    )
                elif outputs[slot] is None:
                    tile = extents(result.labels, stage.tiling.tile)
                    target = Target(spill_chunks(node.shape, node.dtype.itemsize, tile, wanted.get(node)))
                values[slot] = Value(node.shape, node.dtype, target, last_use.get(slot, number), slot in held)
                if fusion.kept.get(node) == slot:
                    known[node] = _pending(slot, values[slot])
            written = sum(values[slot].nbytes for slot in outputs if values[slot].target.stored)
            stages.append(replace(stage, bytes_written=written))
            peak = max(peak, reserved + stage.tiling.memory * machine.sharers)
            held = {slot: nbytes for slot, nbytes in held.items() if values[slot].last_stage > number}
        return Plan(
            tuple(stages),
            tuple(values[slot] for slot in range(len(values))),
            count,
            peak,
            machine,
            self.resumable,
        )

    def _stage(
        self,
        made: Sketch,
        known: dict[Node, Node],
        outputs: list[Output | None],
        machine: Machine,
        chunk_limit: int,
    ) -> tuple[Stage, tuple[Target, ...]]:
        """`outputs` has None for each spill."""
        structure, inputs = assemble(made, known)
        profiles = tuple(map(profile, inputs))
        results = [(extents(r.labels, structure.sizes), r.term.node.dtype.itemsize) for r in made.results]
        # Default chunks shrink only if they do not fit.
        tried = None
        for shift in range(0, LARGEST_CHUNK.bit_length() + 4, 4):
            targets = tuple(
                _target(out, *r, chunk_limit >> shift) for out, r in zip(outputs, results, strict=True)
            )
            if targets != tried and (
                found := _tiled(Problem(structure, profiles, targets, machine, self.resumable))
            ):
                break
            tried = targets
        else:
            raise DoesNotFitError(made)
        structure, tiling = found
        if unsplit := _folded_in_one_tile(structure, tiling):
            # Those folds need no state, and so no kernels of their own.
            fewer, fewer_inputs = assemble(made, known, unsplit)
            other = choose_tiling(
                Problem(fewer, tuple(map(profile, fewer_inputs)), targets, machine, self.resumable)
            )
            if other and other.seconds <= tiling.seconds and sum(other.load_bytes) <= sum(tiling.load_bytes):
                structure, inputs, tiling = fewer, fewer_inputs, other
        return Stage(structure, tiling, inputs, tuple(result.slot for result in made.results)), targets


def _tiled(problem: Problem) -> tuple[Structure, Tiling] | None:
    """A symmetric stage's tasks are squares of whole chunks, so oblong chunks may do better without."""
    problems, mirror = [problem], problem.structure.mirror or ()
    if any(
        len({n for label, n in zip(write.labels, target.unit or (), strict=False) if label in mirror}) > 1
        for write, target in problem.writes
    ):
        problems.append(replace(problem, structure=replace(problem.structure, mirror=None)))
    found = [(p.structure, tiling) for p in problems if (tiling := choose_tiling(p))]
    return min(found, key=lambda pair: pair[1].seconds, default=None)


def _folded_in_one_tile(structure: Structure, tiling: Tiling) -> set[int]:
    whole = {label for label, size in enumerate(structure.sizes) if tiling.tile[label] == size}
    if structure.mirror and structure.mirror[0] not in whole:
        return set()
    return {
        label
        for phase in structure.phases
        if structure.folded(phase) <= whole
        for label in structure.folded(phase)
    }


def _is_small(node: Node, output: Output, made: Sketch, room: int) -> bool:
    largest_load = max(term.node.size for term in made.terms if term.loaded)
    unit_bytes = math.prod(output.unit or ()) * node.dtype.itemsize
    return output.kind == "chunks" and unit_bytes <= room and node.size * _SMALL_OUTPUT <= largest_load


def _target(output: Output | None, shape: Shape, itemsize: int, chunk_limit: int) -> Target:
    if output is None:
        return Target()
    if output.kind == "chunks":
        unit = default_chunks(shape, itemsize, chunk_limit) if output.unit is None else tuple(output.unit)
        return Target(unit, compressed=output.compressed)
    return Target(stored=output.kind == "flat", flat=output.kind == "flat")


def _pending(slot: int, value: Value) -> Node:
    target = value.target
    if value.held:
        layout = Layout(value.shape, stored=False)
    else:
        cell = target.unit or value.shape
        workspace = 3 * math.prod(cell) * value.dtype.itemsize * target.compressed
        layout = Layout(cell, target.compressed, workspace, stored=target.stored)
    return graph.source(Pending(slot, value.shape, value.dtype, layout))


def _badly_laid_out(plan: Plan, fusion: Fusion) -> dict[Node, Shape]:
    """The inputs that cost far more to read than a copy in other chunks would, with the tiles wanted."""
    wanted: dict[Node, Shape] = {}
    for stage, made in zip(plan.stages, fusion.sketches, strict=True):
        tiling = stage.tiling
        if math.prod(stage.counts) == 1:
            continue
        # Not results of earlier stages, nor packed inputs.
        copyable = {term.node for term in made.terms if term.loaded}
        loads = [load for phase in stage.structure.phases for load in phase.loads]
        for load, seconds, nbytes, passes in zip(
            loads, tiling.load_seconds, tiling.load_bytes, tiling.load_passes, strict=True
        ):
            node = stage.inputs[load.input]
            slow = seconds > max(
                3 * (passes + 3) * node.nbytes * READ_SECONDS_PER_BYTE, tiling.seconds / 4, 0.2
            )
            if node in copyable and (slow or nbytes > (passes + 2) * node.nbytes):
                if isinstance(node, Gather) and node.size * 4 > node.operands[0].size:
                    # Scattered reads stay scattered, but they are cheap once the source is not compressed.
                    wanted[graph.unview(node.operands[0])[0]] = ()
                else:
                    wanted[node] = load.tile_shape(tiling.tile)
    return wanted
