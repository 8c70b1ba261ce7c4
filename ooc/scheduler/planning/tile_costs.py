"""What one tile shape costs a stage in time and memory, whatever the order of its loops."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from ooc.blocks.boxes import Shape, ceil_div
from ooc.kernel import Elementwise, Fold, Scan
from ooc.scheduler import machine
from ooc.scheduler.machine import Machine
from ooc.scheduler.plan import Destination
from ooc.scheduler.program import Binding, Call, Phase, Program, Write, extents
from ooc.scheduler.reading.costs import Cost, Profile, read_cost

_ELEMENTWISE_SECONDS = 1.5e-10
# XLA fuses elementwise work, but may keep a few of the values that it needs twice.
_MOST_SHARED_VALUES = 4
_MOST_TINY_STEPS = 30_000
_TINY_STEP_SECONDS = 4e-6


@dataclass(frozen=True)
class Problem:
    program: Program
    inputs: tuple[Profile, ...]
    destinations: tuple[Destination, ...]
    machine: Machine
    resumable: bool

    @functools.cached_property
    def writes(self) -> list[tuple[Write, Destination]]:
        return [(w, self.destinations[w.result]) for phase in self.program.phases for w in phase.writes]


class LoadCost(NamedTuple):
    labels: frozenset[int]
    # The loops of its phase along which its tiles repeat.
    lacks: frozenset[int]
    tiles: int
    nbytes: int
    cost: Cost
    # Loads with one family have tiles of the same array and shape, and share those they hold at once.
    family: tuple[int, Shape]
    # Whether an earlier load of its phase always has the very same tile.
    is_twin: bool


@dataclass(frozen=True)
class TileCosts:
    tile: Shape
    counts: Shape
    # For each label, the fewest tiles that make up whole chunks of every result.
    least_panel: Shape
    loads: list[LoadCost]
    # For each phase, the bytes of one tile's state.
    state_bytes: list[int]
    seconds: float
    largest_value: int
    kernel_bytes: int
    written_bytes: int
    staging_bytes: int
    # Whether the tiles are so small and many that the job is better refused than left to look hung.
    crawls: bool


def tile_costs(problem: Problem, tile: Shape) -> TileCosts:
    program, hardware = problem.program, problem.machine
    counts = tuple(
        max(ceil_div(size, max(length, 1)), 1) for size, length in zip(program.sizes, tile, strict=True)
    )
    loads: list[LoadCost] = []
    state_bytes = [
        sum(_state_bytes(call, phase, tile) for call in phase.stateful) for phase in program.phases
    ]
    seconds, kernel_bytes, largest, crawls = 0.0, 0, max(state_bytes), False
    for number, phase in enumerate(program.phases):
        seen = set()
        for load in phase.loads:
            source, shape = problem.inputs[load.input], load.tile_shape(tile)
            labels = frozenset(label for label in load.labels if label is not None and counts[label] > 1)
            place = load.input, shape, tuple(label if label in labels else None for label in load.labels)
            nbytes, lacks = math.prod(shape) * source.itemsize, phase.labels - labels
            tiles = math.prod(counts[label] for label in labels)
            loads.append(
                LoadCost(labels, lacks, tiles, nbytes, read_cost(source, shape), place[:2], place in seen)
            )
            seen.add(place)
            largest = max(largest, nbytes)
        if phase.is_carry:
            continue
        step_seconds, temporaries, largest_here = _kernel(program, phase, tile, hardware)
        steps: float = math.prod(counts[label] for label in phase.labels)
        if program.mirror and number == 0:
            steps *= (1 + 1 / counts[program.mirror[0]]) / 2
        if number == 0:
            reading = sum(load.nbytes for load in loads) * machine.READ_SECONDS_PER_BYTE
            crawls = steps > _MOST_TINY_STEPS and step_seconds + reading / 4 < _TINY_STEP_SECONDS
        largest = max(largest, largest_here)
        if hardware.platform == "cpu":
            step_seconds += max(largest - machine.LARGEST_CPU_TILE, 0) * machine.FAULT_SECONDS_PER_BYTE
        else:
            step_seconds /= machine.ACCELERATOR_SPEEDUP
        seconds += steps * (step_seconds + machine.STEP_SECONDS)
        kernel_bytes = max(kernel_bytes, temporaries + sum(state_bytes[child] for child in phase.children))

    least_panel = [1] * len(tile)
    written_bytes = staging_bytes = 0
    for write, destination in problem.writes:
        shape, full = extents(write.labels, tile), extents(write.labels, program.sizes)
        itemsize = write.dtype.itemsize
        written_bytes += math.prod(shape) * itemsize
        seconds += _write_seconds(destination, shape, full, itemsize)
        staged = math.prod(destination.chunk or shape) * itemsize if destination.stored else 0
        staging_bytes = max(staging_bytes, staged * (3 if destination.compressed else 1))
        for label, chunk in zip(write.labels, destination.chunk or (), strict=False):
            if label is not None and counts[label] > 1:
                least_panel[label] = math.lcm(least_panel[label], chunk // math.gcd(chunk, tile[label]))
    if program.mirror:
        i, j = program.mirror
        least_panel[i] = least_panel[j] = math.lcm(least_panel[i], least_panel[j])
    least = tuple(map(min, least_panel, counts))
    # Nothing overlaps the first read and the last write.
    seconds += sum(load.nbytes for load in loads) * machine.READ_SECONDS_PER_BYTE / 2
    seconds += (
        written_bytes * machine.WRITE_SECONDS_PER_BYTE / 2 * any(t.stored for t in problem.destinations)
    )
    return TileCosts(
        tile,
        counts,
        least,
        loads,
        state_bytes,
        seconds,
        largest,
        kernel_bytes,
        written_bytes,
        staging_bytes,
        crawls,
    )


def _write_seconds(destination: Destination, tile: Shape, shape: Shape, itemsize: int) -> float:
    nbytes = math.prod(shape) * itemsize
    if not destination.stored or not nbytes:
        return nbytes * machine.COPY_SECONDS_PER_BYTE
    seconds = nbytes * machine.WRITE_SECONDS_PER_BYTE
    tiles = math.prod(map(ceil_div, shape, tile))
    if destination.flat:
        cut = max((axis for axis in range(len(shape)) if tile[axis] < shape[axis]), default=0)
        return seconds + tiles * math.prod(tile[:cut]) * machine.RUN_SECONDS * 2
    if destination.chunk is None:
        return seconds + tiles * machine.CHUNK_WRITE_SECONDS
    # A tile that is not one chunk is copied into chunks, piece by piece.
    pieces = math.prod(map(ceil_div, shape, map(min, tile, destination.chunk)))
    copying = 0 if tile == destination.chunk else nbytes * machine.COPY_SECONDS_PER_BYTE + pieces * 2e-5
    return (
        seconds + copying + math.prod(map(ceil_div, shape, destination.chunk)) * machine.CHUNK_WRITE_SECONDS
    )


def _state_bytes(call: Call, phase: Phase, tile: Shape) -> int:
    """A state grows in proportion to the tile along its phase's loops, so one probe serves every tile."""
    looped = [label for label in call.binding[: call.ndim] if label in phase.labels]
    probe = tuple(
        1 if label is None or label in looped or own == call.scanned or own >= call.ndim else tile[label]
        for own, label in enumerate(call.binding)
    )
    anonymous = replace(call, args=(), binding=tuple(range(len(probe))))
    return _probed_state_bytes(anonymous, probe) * math.prod(extents(looped, tile))


@functools.lru_cache(maxsize=512)
def _probed_state_bytes(call: Call, sizes: Shape) -> int:
    kernel = call.kernel
    assert isinstance(kernel, Fold | Scan)
    with jax.enable_x64(True):
        state = jax.eval_shape(lambda: kernel.init(call.tile(sizes, "cpu", "highest")))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def _share_worked(fold: Call, program: Program, tile: Shape, hardware: Machine) -> float:
    """How much of its tiles a fold works on, on average. A cluster's workers may have other kernels."""
    if not (hardware.local and fold.skips_padding(tile, hardware.platform, hardware.precision)):
        return 1
    sides = ((program.sizes[x], tile[x]) for x in set(fold.binding) if x is not None)
    return math.prod(size / (ceil_div(size, length) * length) for size, length in sides if size)


def _kernel(program: Program, phase: Phase, tile: Shape, hardware: Machine) -> tuple[float, int, int]:
    """The time of one step, its temporaries, and its largest value."""

    def elements(labels: Binding) -> int:
        return math.prod(tile[label] for label in set(labels) if label is not None)

    folds = [
        call for child in phase.children if not (p := program.phases[child]).is_carry for call in p.stateful
    ]
    spans: list[Binding] = [load.labels for load in phase.loads]
    spans += [call.binding[: call.ndim] for call in phase.stateful]
    uses = Counter(ref[0] for call in (*phase.calls, *folds) for ref in call.args)
    seconds, scratch, shared = 0.0, 0, [0]
    # One copy of each unpacked load, each finished fold, and each operand of a kernel that XLA does not fuse.
    copies = {
        (i, 0): elements(load.labels) * load.dtype.itemsize
        for i, load in enumerate(phase.loads)
        if load.packed
    }
    for i, call in enumerate(phase.stateful, len(phase.loads)):
        copies[i, 0] = elements(spans[i]) * sum(dtype.itemsize for dtype in call.dtypes)
    for number, call in enumerate((*phase.calls, *folds)):
        itemsize = sum(dtype.itemsize for dtype in call.dtypes)
        if isinstance(call.kernel, Elementwise):
            spans.append(tuple({label for ref in call.args for label in spans[ref[0]]}))
            seconds += elements(spans[-1]) * _ELEMENTWISE_SECONDS
            if uses[len(spans) - 1] > 1:
                shared.append(elements(spans[-1]) * itemsize)
            continue
        own = call.tile(tile, hardware.platform, hardware.precision)
        spans.append(call.binding[: call.ndim])
        seconds += call.kernel.seconds(own) * (
            _share_worked(call, program, tile, hardware) if call in folds else 1
        )
        scratch += call.kernel.scratch(own)
        for i, ref in enumerate(call.args):
            count = math.prod(own.operand_shape(i))
            as_read = ref[0] < len(phase.loads) and elements(spans[ref[0]]) == count
            if not (as_read and hardware.local) or call.kernel.copies_operands(own):
                copies[ref] = count * call.operand_dtypes[i].itemsize
        if number < len(phase.calls):
            copies[len(spans) - 1, -1] = (
                math.prod(own.shape) * itemsize * (2 if isinstance(call.kernel, Fold) else 1)
            )
    written = [elements(write.labels) * write.dtype.itemsize for write in phase.writes]
    seconds += sum(written) * machine.COPY_SECONDS_PER_BYTE
    # The copies that XLA is sure to make, which it allocates as one block.
    block = sum(nbytes for ref, nbytes in copies.items() if ref[0] >= len(phase.loads) + len(phase.stateful))
    block += sum(elements(call.binding[: call.ndim]) * call.dtypes[0].itemsize for call in folds)
    if hardware.platform == "cpu" and block > machine.LARGEST_REUSED_BLOCK:
        seconds += block * machine.FAULT_SECONDS_PER_BYTE
    temporaries = scratch + sum(copies.values()) + sum(sorted(shared)[-_MOST_SHARED_VALUES:])
    return seconds, temporaries, max([0, *copies.values(), *written, *shared])
