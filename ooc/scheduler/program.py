"""What a stage computes, as plain data that refers to no array.

A stage is a loop over labelled axes. Its first phase runs once for each tile of all of them. A phase
may feed folds, whose results go to a child phase over fewer labels, which runs each time they are
complete. Axes of length 1 have the label None.

A load or a kernel may see a label through a window. Its tiles are then longer than the loop's, and overlap.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape, ceil_div
from ooc.kernel import Kernel, Tile, Window
from ooc.scheduler.decoding import Decode
from ooc.scheduler.domain import Domain
from ooc.scheduler.machine import Machine

Binding = tuple[int | None, ...]
# One for each entry of a binding, or none at all if every tile is the loop's own.
Windows = tuple[Window, ...]
# A value of a program: its place among the loads, finished folds and calls, and which result of that.
Ref = tuple[int, int]


@dataclass(frozen=True)
class Load:
    # Which of the stage's inputs it reads.
    input: int
    labels: Binding
    dtype: np.dtype
    # For an input that stays as it is stored until it is on the device.
    decode: Decode | None = None
    windows: Windows = ()

    @property
    def density(self) -> Shape:
        """How many values each element of the input holds, along each axis."""
        return self.decode.density(len(self.labels)) if self.decode else (1,) * len(self.labels)

    def tile_shape(self, tile: Shape) -> Shape:
        """The shape of the host buffer."""
        return self._as_stored(extents(self.labels, tile, self.windows))

    def strides(self, tile: Shape) -> Shape:
        """How far each tile of the input starts from the one before, along each axis."""
        abutting = tuple(Window(window.step, window.step) for window in self.windows)
        return self._as_stored(extents(self.labels, tile, abutting))

    def halos(self, tile: Shape) -> Shape:
        """How many positions each tile shares with the next, along each axis."""
        return tuple(max(a - b, 0) for a, b in zip(self.tile_shape(tile), self.strides(tile), strict=True))

    def _as_stored(self, shape: Shape) -> Shape:
        return tuple(map(ceil_div, shape, self.density)) if self.decode else shape


@dataclass(frozen=True)
class Call:
    kernel: Kernel = field(compare=False)
    # The kernel's `repr`, which tells apart parameters that compare equal, such as 1 and 1.0.
    identity: str
    args: tuple[Ref, ...]
    # The stage's label for each of the kernel's own.
    binding: Binding
    labels: tuple[tuple[int, ...], ...]
    ndim: int
    scanned: int | None
    operand_dtypes: tuple[np.dtype, ...]
    dtypes: tuple[np.dtype, ...]
    # The kernel's name once it has a route, which its `repr` leaves out.
    route: str | None = None
    windows: Windows = ()

    def tile(
        self, sizes: Shape, platform: str, precision: str, real: Mapping[int, Any] | None = None
    ) -> Tile:
        """The kernel's view of a tile of the stage. `real` has the unpadded length of some of its labels."""
        padded = {
            own: self.windows[own].length(real[label]) if self.windows else real[label]
            for own, label in enumerate(self.binding)
            if real and label is not None and label in real
        }
        own = extents(self.binding, sizes, self.windows)
        return Tile(
            self.labels, self.operand_dtypes, own, self.ndim, self.scanned, platform, precision, padded
        )

    def routed(self, sizes: Shape, machine: Machine, beside_other_folds: bool) -> Call:
        """The call with its kernel's route chosen for tiles of that size."""
        tile = self.tile(sizes, machine.platform, machine.precision)
        # A library that is called from Python keeps its own threads spinning between calls. They would take
        # the cores from XLA's work on any other fold of the same step (benchmark: grm).
        kernel = self.kernel.routed(tile, machine.features, may_call_python=not beside_other_folds)
        return self if kernel is self.kernel else replace(self, kernel=kernel, route=kernel.name)


@dataclass(frozen=True)
class Write:
    # Which of the stage's results it is.
    result: int
    value: Ref
    labels: Binding
    dtype: np.dtype


@dataclass(frozen=True)
class Phase:
    """One compiled kernel. A phase that does nothing only holds the carry of a scan."""

    # Its loops. Labels that a kernel needs whole have none.
    labels: frozenset[int]
    parent: int | None
    loads: tuple[Load, ...] = ()
    # The folds, or the scan, whose state it holds.
    stateful: tuple[Call, ...] = ()
    calls: tuple[Call, ...] = ()
    writes: tuple[Write, ...] = ()
    # The phases whose states it updates: those of folds, then one for each scan among its calls.
    children: tuple[int, ...] = ()
    is_carry: bool = False


@dataclass(frozen=True)
class Program:
    sizes: Shape
    # Parents come before their children.
    phases: tuple[Phase, ...]
    # The tiles that the first phase runs on.
    domain: Domain

    @property
    def parallel(self) -> frozenset[int]:
        """The labels that nothing folds or scans."""
        return frozenset.intersection(*(phase.labels for phase in self.phases))

    def folded(self, phase: Phase) -> frozenset[int]:
        """The labels over which the state of `phase` builds up."""
        return frozenset() if phase.parent is None else self.phases[phase.parent].labels - phase.labels

    def folds_fed_by(self, phase: Phase) -> list[Call]:
        """The folds that take a step in the compiled kernel of `phase`."""
        children = (self.phases[child] for child in phase.children)
        return [call for child in children if not child.is_carry for call in child.stateful]

    def routed(self, sizes: Shape, machine: Machine) -> Program:
        """The program with the route of every kernel chosen for tiles of that size."""

        def with_routes(phase: Phase) -> Phase:
            shared = phase.parent is not None and len(self.folds_fed_by(self.phases[phase.parent])) > 1
            return replace(
                phase,
                calls=tuple(call.routed(sizes, machine, False) for call in phase.calls),
                stateful=tuple(call.routed(sizes, machine, shared) for call in phase.stateful),
            )

        return replace(self, phases=tuple(map(with_routes, self.phases)))

    def keeps_both_triangles(self, phase: Phase) -> bool:
        """Whether `phase` folds a symmetric result further, with a state for each tile and its opposite."""
        return bool(phase.parent) and self.domain.spans(phase.labels)

    def open_phases(self, split: int) -> list[int]:
        """The phases whose states outlive a part of the label `split`."""
        return [i for i, phase in enumerate(self.phases) if split in self.folded(phase)]


def extents(labels: Sequence[int | None], sizes: Sequence[int], windows: Windows = ()) -> Shape:
    plain = tuple(1 if label is None else sizes[label] for label in labels)
    return tuple(map(Window.length, windows, plain)) if windows else plain


def elementwise_order(call: Call, operands: Iterable[Iterable[int | None]]) -> tuple[int, ...]:
    """The order of axes in which to compute, from the labels of each operand's value.

    It is the result's own, unless the operands that have every label all stand otherwise. Then it is the
    first one's, so that a chain of operations on a transposed tile is transposed only at its end.
    """
    orders = [tuple(label for label in labels if label is not None) for labels in operands]
    present = {label for order in orders for label in order}
    own = tuple(label for label in call.binding[: call.ndim] if label is not None and label in present)
    complete = [order for order in orders if len(order) == len(own)]
    return complete[0] if complete and own not in complete else own


def windows_at(windows: Windows, places: Iterable[int | None]) -> Windows:
    """The windows of some of the axes. None stands for an axis that has none."""
    if not windows:
        return ()
    chosen = tuple(Window() if place is None else windows[place] for place in places)
    return chosen if any(window != Window() for window in chosen) else ()
