"""Let shifted slices of one value share one load, and one computation of it.

`x[2:] - 2 * x[1:-1] + x[:-2]` selects from `x` three times, and would read it three times. The least
selection that covers all three, here `x` itself, is their *hull*. Each slice becomes a `Shift` of the hull: a
kernel that sees it through a window of 3, and drops the positions that it does not want. All three then
ask for the same overlapping tiles.

Rolls and pads are slices that run past the ends, so the hull of `roll(u, 1) + roll(u, -1)` is `u` with one
more element at each end. Pushing that hull down through an earlier step of the stencil gives the next hull,
which is two longer. So the work of planning, and of the kernel, grows in proportion to the steps.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import lax

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.graph import Apply, Concat, Extend, Node, Slice, View
from ooc.kernel import Elementwise, Fold, Map, Tile, Window
from ooc.scheduler.decoding import undecoded
from ooc.scheduler.machine import Machine

# How many times the elements of a tile its windows may cover.
_MOST_OVERLAP = 1.75
# A window with so few more positions is better than separate loads, however small the tiles.
_THIN_HALO = 2
# Interleaved slices such as `x[::2]` and `x[1::2]` share a hull that is up to this many times as dense.
_MOST_INTERLEAVED = 4
# A product's operands share a hull if its result is this many times smaller than they are.
_SMALL_RESULT = 16
# Keeps the time of grouping in proportion to the number of slices.
_GROUPS_TRIED = 8


@dataclass(frozen=True)
class Shift(Map):
    """Every `steps`-th element from `offsets` on."""

    offsets: Shape
    steps: Shape
    fuses = True

    def __call__(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        sides = zip(self.offsets, self.steps, tile.shape, strict=True)
        stops = [offset + (count - 1) * step + 1 for offset, step, count in sides]
        return lax.slice(operands[0], self.offsets, stops, self.steps)


def gains_by_shifts(node: Node) -> bool:
    """Whether `node` takes its operands in a way that lets them share tiles."""
    if not isinstance(node, Apply):
        return False
    if isinstance(node.kernel, Fold):
        # Such as `x[1:] @ x[:-1]`. A product with another array is faster on tiles just as they were read.
        # So is `x[1:].T @ x[1:]`, which would lose its symmetry.
        selections = {graph.unview(x)[0] for x in node.operands}
        # A large result takes many passes, in which the operands seldom want the same tile.
        is_small = node.size * _SMALL_RESULT <= max(x.size for x in selections)
        return is_small and len(selections) > len({graph.unmove(x)[0] for x in selections})
    return isinstance(node.kernel, Elementwise)


def tile_bytes(machine: Machine) -> int:
    """About what a tile of elementwise work will take, which decides how wide a window is worth having."""
    memory = min(machine.memory // machine.sharers, machine.device_memory or machine.memory)
    return max(min(memory // 16, machine.rates.cached_bytes // 4), 1)


class Halos:
    """How many more positions than it makes each kernel would load, along each axis. Operands come first."""

    def __init__(self, cuts: Set[Node], tile_bytes: int) -> None:
        self._cuts, self._tile_bytes = cuts, tile_bytes
        self._halos: dict[Node, list[float]] = {}

    def add(self, node: Apply) -> None:
        if any(halos := self._of(node)):
            self._halos[node] = halos

    def too_wide(self, node: Apply) -> bool:
        """Whether a shift had better read its operand than compute it through more shifts."""
        if graph.unview(node.operands[0])[0] not in self._halos:
            return False
        return _overlaps_too_much(self._of(node), node.shape, self._tile_bytes // node.dtype.itemsize)

    def _of(self, node: Apply) -> list[float]:
        halos = [0.0] * len(node.sizes)
        for operand, labels in zip(node.operands, node.labels, strict=True):
            x, axes = graph.unview(operand)
            for axis, halo in zip(axes, () if x in self._cuts else self._halos.get(x, ()), strict=False):
                if axis is not None:
                    halos[labels[axis]] = max(halos[labels[axis]], halo)
        for label, followed, (step, span) in node.windows:
            halos[followed] = max(halos[followed], (halos[label] + span) / step - 1)
        return halos[: node.ndim]


def _overlaps_too_much(halos: Sequence[float], shape: Shape, tile_elements: int) -> bool:
    """Whether tiles of an array of `shape` would overlap too much, with these halos along its axes."""
    overlap, left = 1.0, float(max(tile_elements, 1))
    for done, (size, halo) in enumerate(sorted(zip(shape, halos, strict=True))):
        # The tile is as near to a cube as the array allows.
        side = min(size, left ** (1 / (len(shape) - done)))
        overlap, left = overlap * (1 + halo / side), left / side
    return overlap > _MOST_OVERLAP and max(halos) > _THIN_HALO


class _Side(NamedTuple):
    """What a selection takes along one axis."""

    positions: range
    # The positions that it wraps round. If there are none, those beyond the ends have any value.
    cycle: range | None = None


class _Footprint(NamedTuple):
    frame: Node
    sides: tuple[_Side, ...]


class _Neighbours(NamedTuple):
    hull: tuple[_Side, ...]
    # The least length of a member along each axis.
    shortest: Shape
    members: dict[Node, tuple[_Side, ...]]


class Shifts:
    """Takes the selections of each value of a graph, consumers first."""

    def __init__(self, tile_bytes: int) -> None:
        self._tile_bytes = tile_bytes
        # The kernel that takes the place of each selection.
        self.kernels: dict[Node, Node] = {}
        # For an array that stands in padded ones: where, and the selections of those that will be loaded.
        self._pads: dict[Node, list[tuple[_Pad, Node, _Neighbours]]] = defaultdict(list)

    def share(self, selections: Iterable[Node]) -> list[Node]:
        """The hulls of `selections`, and those selections that share nothing."""
        alike: dict[tuple, list[tuple[Node, tuple[_Side, ...]]]] = defaultdict(list)
        for selection in selections:
            frame, sides = _footprint(selection)
            if not self._take_from_pad(selection, frame, sides):
                alike[frame, tuple(side.positions.step for side in sides)].append((selection, sides))
        needed: list[Node] = []
        for (frame, _), members in alike.items():
            for group in self._groups(frame, members):
                hull = _worthwhile_hull(frame, group)
                if hull is None:
                    needed += group.members
                    continue
                needed.append(hull)
                for member, sides in group.members.items():
                    self._shift(member, sides, hull, group.hull)
                if pad := _pad_of(frame):
                    self._pads[pad.inner.frame].append((pad, hull, group))
        return needed

    def _groups(self, frame: Node, members: list[tuple[Node, tuple[_Side, ...]]]) -> list[_Neighbours]:
        groups: list[_Neighbours] = []
        for member, sides in sorted(members, key=lambda pair: [side.positions.start for side in pair[1]]):
            for i in range(len(groups))[: -_GROUPS_TRIED - 1 : -1]:
                if joined := self._joined(frame, groups[i], member, sides):
                    groups[i] = joined
                    break
            else:
                groups.append(_Neighbours(sides, member.shape, {member: sides}))
        return groups

    def _joined(
        self, frame: Node, group: _Neighbours, member: Node, sides: Sequence[_Side]
    ) -> _Neighbours | None:
        shortest = tuple(map(min, group.shortest, member.shape))
        hull, halos = [], []
        for so_far, side, size, length in zip(group.hull, sides, frame.shape, shortest, strict=True):
            if (both := _covering(so_far, side, size)) is None:
                return None
            density = side.positions.step // both.positions.step
            halo = (len(both.positions) - 1) // density + 1 - length
            is_near = halo <= max(length // 4, _THIN_HALO) and density <= _MOST_INTERLEAVED
            if not is_near or (length == 1 and len(both.positions) > 1):
                return None
            hull.append(both)
            halos.append(halo)
        if _overlaps_too_much(halos, shortest, self._tile_bytes // frame.dtype.itemsize):
            return None
        # Decoding on the host would cost more than the reads that a window saves.
        windows = [Window(span=len(side.positions) - n + 1) for side, n in zip(hull, shortest, strict=True)]
        if undecoded(frame)[1] and not undecoded(frame, windows)[1]:
            return None
        return _Neighbours(tuple(hull), shortest, group.members | {member: tuple(sides)})

    def _take_from_pad(self, member: Node, frame: Node, sides: Sequence[_Side]) -> bool:
        """In `p[2:] + p[:-2] - 2 * x`, where `p` is `x` padded, the hull of `p` has `x` in it already."""
        for pad, hull, group in self._pads.get(frame, ()):
            if (in_pad := pad.moved(sides)) and all(side.positions.step == 1 for side in group.hull):
                joined = self._joined(pad.padded, group, member, in_pad)
                if joined and joined.hull == group.hull:
                    self._shift(member, in_pad, hull, group.hull)
                    return True
        return False

    def _shift(self, member: Node, sides: Sequence[_Side], hull: Node, around: Sequence[_Side]) -> None:
        if member == hull:
            return
        pairs = [(side.positions, outer.positions) for side, outer in zip(sides, around, strict=True)]
        offsets = tuple((own.start - outer.start) // outer.step for own, outer in pairs)
        steps = tuple(own.step // outer.step for own, outer in pairs)
        axes = range(member.ndim)
        windows = {
            (axis, "hull"): (axis, Window(step, len(outer) - (len(own) - 1) * step))
            for axis, (own, outer), step in zip(axes, pairs, steps, strict=True)
            if len(own) < len(outer)
        }
        labels = [(axis, "hull") if (axis, "hull") in windows else axis for axis in axes]
        kernel = Shift(offsets, steps)
        self.kernels[member] = graph.apply(kernel, [hull], [labels], axes, member.dtype, windows=windows)


def _whole(x: Node) -> list[_Side]:
    return [_Side(range(size)) for size in x.shape]


def _span(positions: range) -> range:
    return range(min(positions[0], positions[-1]), max(positions[0], positions[-1]) + 1)


def _lies_in(inner: range, outer: range) -> bool:
    return not inner or (inner[0] in outer and inner[-1] in outer)


def _footprint(selection: Node) -> _Footprint:
    """The node under the slices and extensions at the top of `selection`, and what they take of it."""
    frame, moves = selection, []
    while isinstance(frame, Slice | Extend):
        moves.append(frame)
        frame = frame.operands[0]
    sides = _whole(frame)
    for move in reversed(moves):
        if isinstance(move, Slice):
            sides = [
                _Side(graph.subrange(side.positions, taken), side.cycle)
                for side, taken in zip(sides, move.ranges, strict=True)
            ]
            continue
        positions, cycle = sides[move.axis]
        if move.wraps and (abs(positions.step) > 1 or (cycle and len(cycle) != len(positions))):
            # One cycle cannot describe this, so the positions count from the operand instead.
            frame = move.operands[0]
            sides = _whole(frame)
            positions, cycle = sides[move.axis]
        if move.wraps and not cycle:
            size = frame.shape[move.axis]
            cycle = range(size) if len(positions) == size else _span(positions)
        sides[move.axis] = _Side(graph.subrange(positions, move.positions), cycle)
    return _Footprint(frame, tuple(_Side(p) if c and _lies_in(p, c) else _Side(p, c) for p, c in sides))


def _covering(first: _Side, second: _Side, size: int) -> _Side | None:
    """The least side with the values of both, whose steps have one sign. None if they wrap differently."""
    cycle = first.cycle or second.cycle
    for positions, own in (first, second):
        span = _span(positions)
        real = range(max(span.start, 0), min(span.stop, size))
        if cycle and (own != cycle if own else not _lies_in(real, cycle)):
            return None
    a, b = first.positions, second.positions
    step = math.gcd(a.step, b.step, a.start - b.start)
    ends = a[0], a[-1], b[0], b[-1]
    positions = range(min(ends), max(ends) + 1, step)
    return _Side(positions if a.step > 0 else positions[::-1], cycle)


def _worthwhile_hull(frame: Node, group: _Neighbours) -> Node | None:
    if len(group.members) == 1:
        return next(iter(group.members))
    # What is read comes in whole chunks or pages anyway, but what is computed costs by the element.
    most = sum(member.size for member in group.members) * (1 if isinstance(frame, Apply) else 2)
    if math.prod(len(side.positions) for side in group.hull) > most:
        return None
    hull = frame
    for axis, (positions, cycle) in enumerate(group.hull):
        span, first = _span(positions), cycle.start if cycle else 0
        hull = graph.extended(hull, axis, cycle, wraps=False) if cycle else hull
        hull = graph.extended(hull, axis, range(span.start - first, span.stop - first), wraps=bool(cycle))
    steps = [side.positions.step for side in group.hull]
    hull = graph.sliced(hull, [range(size)[::step] for size, step in zip(hull.shape, steps, strict=True)])
    return None if isinstance(hull, View) else hull


class _Pad(NamedTuple):
    """A concatenation whose largest part is a box of another array."""

    padded: Node
    inner: _Footprint
    corner: Shape

    def moved(self, sides: Sequence[_Side]) -> list[_Side] | None:
        """Where a selection of that array lies in the concatenation, if all of it does."""
        found = []
        for (positions, cycle), (box, _), start in zip(sides, self.inner.sides, self.corner, strict=True):
            if cycle or positions.step != 1 or not _lies_in(positions, box):
                return None
            found.append(
                _Side(range(positions.start - box.start + start, positions.stop - box.start + start))
            )
        return found


def _pad_of(padded: Node) -> _Pad | None:
    part, corner = padded, [0] * padded.ndim
    while isinstance(part, Concat) and part.dtype == padded.dtype:
        lengths = [x.shape[part.axis] for x in part.operands]
        longest = lengths.index(max(lengths))
        corner[part.axis] += sum(lengths[:longest])
        part = part.operands[longest]
    if part == padded or part.dtype != padded.dtype or isinstance(part, View):
        return None
    inner = _footprint(part)
    # A gap in the part may hold anything, so only a plain box will do.
    is_box = not any(isinstance(move, Extend) for move in graph.unmove(part)[1])
    is_box &= all(side.positions.step == 1 for side in inner.sides)
    # A border such as `abs(x).max()` needs `x` first, and so cannot take it from the padded array.
    made_of = graph.walk([padded], lambda x: () if x == inner.frame or isinstance(x, Apply) else x.operands)
    is_only_moved = all(x == inner.frame or not isinstance(x, Apply) for x in made_of)
    return _Pad(padded, inner, tuple(corner)) if is_box and is_only_moved else None
