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
from ooc.scheduler.fusion.cuts import Fusion, Merge, fuse
from ooc.scheduler.fusion.draft import Draft
from ooc.scheduler.fusion.phases import into_program
from ooc.scheduler.fusion.pushdown import push_down
from ooc.scheduler.machine import READ_SECONDS_PER_BYTE, Machine
from ooc.scheduler.plan import Destination, Output, Plan, Value
from ooc.scheduler.planning.chunking import LARGEST_CHUNK, default_chunks, spill_chunks
from ooc.scheduler.planning.refusal import DoesNotFitError, refusal
from ooc.scheduler.planning.search import choose_tiling
from ooc.scheduler.planning.tile_costs import Problem
from ooc.scheduler.program import Program, extents
from ooc.scheduler.reading.costs import profile
from ooc.scheduler.stage import EarlierResult, Stage
from ooc.scheduler.tiling import Tiling

# Intermediate results stay in memory within this share of the budget. A resumable job writes them
# with every checkpoint and a cluster sends them to every worker, so those keep few.
_IN_MEMORY_SHARE = 8
_MOST_IN_MEMORY_TO_COPY = 4 * 2**20
# An output is small when its stage reads an input this many times larger.
_SMALL_OUTPUT = 16
# A default chunk takes no more than this share of the budget.
_CHUNK_SHARE = 8
_IN_MEMORY = Output("memory")


def make_plan(
    nodes: Sequence[Node], outputs: Sequence[Output], machine: Machine, *, resumable: bool = False
) -> Plan:
    job = _Planner(push_down(nodes), outputs, resumable)
    try:
        return job.plan(machine)
    except DoesNotFitError as error:
        raise refusal(job.feasible, machine, job.nodes, outputs, error.draft) from None


class _Planner:
    def __init__(self, nodes: list[Node], outputs: Sequence[Output], resumable: bool) -> None:
        self.nodes, self.outputs, self.resumable = nodes, outputs, resumable
        self.fusion = fuse(nodes)

    def plan(self, machine: Machine) -> Plan:
        plan, fusion = self.feasible(machine)
        if any(draft.widened for draft in fusion.drafts):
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
                if error.draft is None:
                    raise
                if len(error.draft.results) > 1:
                    merge = "strictly" if error.draft.widened else "never"
                else:
                    costly = {term.node for draft in fusion.drafts for term in draft.costly_terms()}
                    operands = {
                        graph.unview(x)[0] for term in error.draft.costly_terms() for x in term.node.operands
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
        room = (budget - resident) // _IN_MEMORY_SHARE // copies
        if self.resumable or not machine.local:
            room = min(room, _MOST_IN_MEMORY_TO_COPY)
        last_use = {slot: number for number, needs in enumerate(fusion.needs) for slot in needs}
        in_memory: dict[int, int] = {}
        known: dict[Node, Node] = {}
        values: dict[int, Value] = {}
        stages, peak = [], resident
        for number, draft in enumerate(fusion.drafts):
            outputs = {r.slot: self.outputs[r.slot] if r.slot < count else None for r in draft.results}
            for slot, output in outputs.items():
                node = fusion.values[slot]
                if sum(in_memory.values()) + node.nbytes <= room and (
                    not output or _is_small(node, output, draft, room)
                ):
                    in_memory[slot] = node.nbytes
            reserved = resident + sum(in_memory.values()) * copies
            own = replace(machine, memory=(budget - reserved) // machine.sharers)
            chunk_limit = min(
                LARGEST_CHUNK, budget // machine.sharers // (_CHUNK_SHARE + 2 * len(outputs) - 2)
            )
            kinds = [_IN_MEMORY if slot in in_memory else output for slot, output in outputs.items()]
            stage, destinations = self._stage(draft, known, kinds, own, chunk_limit)
            for result, destination in zip(draft.results, destinations, strict=True):
                slot, node = result.slot, fusion.values[result.slot]
                if slot in in_memory:
                    destination = _destination(
                        outputs[slot] or _IN_MEMORY, node.shape, node.dtype.itemsize, chunk_limit
                    )
                elif outputs[slot] is None:
                    tile = extents(result.labels, stage.tiling.tile)
                    destination = Destination(
                        spill_chunks(node.shape, node.dtype.itemsize, tile, wanted.get(node))
                    )
                values[slot] = Value(
                    node.shape, node.dtype, destination, last_use.get(slot, number), slot in in_memory
                )
                if fusion.kept.get(node) == slot:
                    known[node] = _earlier_result(slot, values[slot])
            written = sum(values[slot].nbytes for slot in outputs if values[slot].destination.stored)
            stages.append(replace(stage, bytes_written=written))
            peak = max(peak, reserved + stage.tiling.memory * machine.sharers)
            in_memory = {
                slot: nbytes for slot, nbytes in in_memory.items() if values[slot].last_stage > number
            }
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
        draft: Draft,
        known: dict[Node, Node],
        outputs: list[Output | None],
        machine: Machine,
        chunk_limit: int,
    ) -> tuple[Stage, tuple[Destination, ...]]:
        """`outputs` has None for each spill."""
        program, inputs = into_program(draft, known)
        profiles = tuple(map(profile, inputs))
        results = [(extents(r.labels, program.sizes), r.term.node.dtype.itemsize) for r in draft.results]
        # Default chunks shrink only if they do not fit.
        tried = None
        for shift in range(0, LARGEST_CHUNK.bit_length() + 4, 4):
            destinations = tuple(
                _destination(out, *r, chunk_limit >> shift) for out, r in zip(outputs, results, strict=True)
            )
            if destinations != tried and (
                found := _tiled(Problem(program, profiles, destinations, machine, self.resumable))
            ):
                break
            tried = destinations
        else:
            raise DoesNotFitError(draft)
        program, tiling = found
        if unsplit := _folded_in_one_tile(program, tiling):
            # Those folds need no state, and so no kernels of their own.
            fewer, fewer_inputs = into_program(draft, known, unsplit)
            other = choose_tiling(
                Problem(fewer, tuple(map(profile, fewer_inputs)), destinations, machine, self.resumable)
            )
            if other and other.seconds <= tiling.seconds and sum(other.load_bytes) <= sum(tiling.load_bytes):
                program, inputs, tiling = fewer, fewer_inputs, other
        return Stage(program, tiling, inputs, tuple(result.slot for result in draft.results)), destinations


def _tiled(problem: Problem) -> tuple[Program, Tiling] | None:
    """A symmetric stage's tasks are squares of whole chunks, so oblong chunks may do better without."""
    problems, mirror = [problem], problem.program.mirror or ()
    if any(
        len({n for label, n in zip(write.labels, destination.chunk or (), strict=False) if label in mirror})
        > 1
        for write, destination in problem.writes
    ):
        problems.append(replace(problem, program=replace(problem.program, mirror=None)))
    found = [(p.program, tiling) for p in problems if (tiling := choose_tiling(p))]
    return min(found, key=lambda pair: pair[1].seconds, default=None)


def _folded_in_one_tile(program: Program, tiling: Tiling) -> set[int]:
    whole = {label for label, size in enumerate(program.sizes) if tiling.tile[label] == size}
    if program.mirror and program.mirror[0] not in whole:
        return set()
    return {
        label for phase in program.phases if program.folded(phase) <= whole for label in program.folded(phase)
    }


def _is_small(node: Node, output: Output, draft: Draft, room: int) -> bool:
    largest_load = max(term.node.size for term in draft.terms if term.loaded)
    chunk_bytes = math.prod(output.chunk or ()) * node.dtype.itemsize
    return output.kind == "chunks" and chunk_bytes <= room and node.size * _SMALL_OUTPUT <= largest_load


def _destination(output: Output | None, shape: Shape, itemsize: int, chunk_limit: int) -> Destination:
    if output is None:
        return Destination()
    if output.kind == "chunks":
        chunk = default_chunks(shape, itemsize, chunk_limit) if output.chunk is None else tuple(output.chunk)
        return Destination(chunk, compressed=output.compressed)
    return Destination(stored=output.kind == "flat", flat=output.kind == "flat")


def _earlier_result(slot: int, value: Value) -> Node:
    destination = value.destination
    if value.in_memory:
        layout = Layout(value.shape, stored=False)
    else:
        chunk = destination.chunk or value.shape
        workspace = 3 * math.prod(chunk) * value.dtype.itemsize * destination.compressed
        layout = Layout(chunk, destination.compressed, workspace, stored=destination.stored)
    return graph.source(EarlierResult(slot, value.shape, value.dtype, layout))


def _badly_laid_out(plan: Plan, fusion: Fusion) -> dict[Node, Shape]:
    """The inputs that cost far more to read than a copy in other chunks would, with the tiles wanted."""
    wanted: dict[Node, Shape] = {}
    for stage, draft in zip(plan.stages, fusion.drafts, strict=True):
        tiling = stage.tiling
        if math.prod(stage.counts) == 1:
            continue
        # Not results of earlier stages, nor packed inputs.
        copyable = {term.node for term in draft.terms if term.loaded}
        loads = [load for phase in stage.program.phases for load in phase.loads]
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
