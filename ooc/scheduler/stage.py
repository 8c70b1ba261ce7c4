"""A planned stage, its tasks, and the steps that make up a task."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ooc import graph
from ooc.blocks.boxes import Box, Shape, ceil_div
from ooc.blocks.reader import Layout, Reader
from ooc.graph import Node, Source
from ooc.kernel import Fold
from ooc.scheduler.program import Phase, Program
from ooc.scheduler.tiling import Tiling


class StandIn(Reader):
    """Takes the place of an array in a plan, until the plan is bound to one that can be read."""

    def __init__(self, name: str, shape: Shape, dtype: np.dtype, layout: Layout) -> None:
        self.shape, self.dtype, self.layout = shape, dtype, layout
        self.name = self.token = name

    def read(self, box: Box, out: np.ndarray) -> None:
        raise RuntimeError(f"{self.name} has not been bound to an array.")

    def fingerprint(self) -> None:
        return None


class EarlierResult(StandIn):
    """Stands for the result of an earlier stage."""

    def __init__(self, slot: int, shape: Shape, dtype: np.dtype, layout: Layout) -> None:
        super().__init__(f"value {slot}", shape, dtype, layout)
        self.slot = slot


def bound_input(node: Node, values: Mapping[int, Node]) -> Node:
    """`node`, with the source in `values` for each earlier result under it."""
    if isinstance(node, Source):
        return values[node.reader.slot] if isinstance(node.reader, EarlierResult) else node
    sources = (x for x in graph.walk([node]) if isinstance(x, Source))
    return graph.substitute([node], {x: bound_input(x, values) for x in sources})[0]


class Task(NamedTuple):
    # Which panel of each parallel label.
    panel: Shape
    # Which part of the split label; None to take only the finishing steps.
    part: int | None
    # Whether the states of the parts are finished and written afterwards.
    finish: bool


class Step(NamedTuple):
    phase: int
    # Which tile of each label.
    at: Shape
    # Whether the phase's state is that of the opposite tile of a symmetric stage, which needs it next.
    mirrored: bool = False


@dataclass(frozen=True, repr=False, kw_only=True)
class Stage:
    program: Program
    tiling: Tiling
    inputs: tuple[Node, ...]
    # Which of the plan's values each result is.
    slots: tuple[int, ...]
    bytes_written: int
    # How to arrive at its program again: `Draft.merges`, and the folded labels that got no loop.
    merges: tuple
    unsplit: tuple[int, ...]
    # Of `bytes_written`, the rows of gathers that are dealt to temporary files before the first task.
    dealt_bytes: int = 0
    # What is read only for checksums.
    checking_bytes: int = 0

    @property
    def bytes_read(self) -> int:
        return sum(self.tiling.load_bytes) + self.checking_bytes

    @functools.cached_property
    def counts(self) -> Shape:
        """The number of tiles along each label."""
        return tuple(
            max(ceil_div(size, max(n, 1)), 1)
            for size, n in zip(self.program.sizes, self.tiling.tile, strict=True)
        )

    @functools.cached_property
    def open_phases(self) -> list[int]:
        """The phases whose states pass from one part of a panel to the next."""
        if self.tiling.parts == 1:
            return []
        return self.program.open_phases(self.tiling.order[len(self.program.parallel)])

    @property
    def step_count(self) -> int:
        """How often the first phase runs."""
        return self.program.domain.count(range(len(self.counts)), self.counts)

    @functools.cached_property
    def needs(self) -> set[int]:
        return {reader.slot for reader in graph.readers(self.inputs) if isinstance(reader, EarlierResult)}

    def bound(self, values: Mapping[int, Node]) -> Stage:
        """The stage, with the source in `values` for each earlier result."""
        return replace(self, inputs=tuple(bound_input(x, values) for x in self.inputs)) if values else self

    def tasks(self) -> Iterator[Task]:
        labels, parts = self.tiling.order[: len(self.program.parallel)], self.tiling.parts
        for panel in self._nested(labels, [range(self._panels(label)) for label in labels]):
            for part in range(parts):
                yield Task(tuple(panel[label] for label in labels), part, part == parts - 1)

    def steps(self, task: Task) -> Iterator[Step]:
        order, parallel = self.tiling.order, len(task.panel)
        panels = [range(i, i + 1) for i in task.panel] + [range(self._panels(x)) for x in order[parallel:]]
        if task.part is not None:
            part = list(panels)
            if (parts := self.tiling.parts) > 1:
                count = len(panels[parallel])
                part[parallel] = range(count * task.part // parts, count * (task.part + 1) // parts)
            for at in self._tiles(order, part):
                yield from self._descend(0, at)
        for number in self.open_phases if task.finish else ():
            phase = self.program.phases[number]
            if not phase.is_carry:
                own = [i for i, label in enumerate(order) if label in phase.labels]
                for at in self._tiles([order[i] for i in own], [panels[i] for i in own]):
                    other = self.program.domain.opposite(at)
                    if self.program.keeps_both_triangles(phase) and other != at:
                        yield from self._descend(number, other)
                    yield from self._descend(number, at)

    def padded_labels(self, phase: Phase) -> tuple[int, ...]:
        """The labels whose last tile is padded, of those that the kernels of `phase` want to know about."""
        tile, sizes, wanted = self.tiling.tile, self.program.sizes, set[int]()
        for child in (self.program.phases[child] for child in phase.children):
            if not child.is_carry:
                wanted |= self.program.folded(child)
                if any(
                    isinstance(call.kernel, Fold) and call.kernel.skips_padding for call in child.stateful
                ):
                    wanted |= child.labels
        for call in (*phase.calls, *self.program.folds_fed_by(phase)):
            if call.kernel.minds_padding:
                wanted |= {label for label in call.binding if label is not None}
        return tuple(label for label in sorted(wanted) if self.counts[label] * tile[label] != sizes[label])

    def is_complete(self, phase: int, at: Shape) -> bool:
        """Whether the step of its parent at `at` is the last to update the state of `phase`."""
        return all(at[label] == last for label, last in self._last_tiles[phase])

    @functools.cached_property
    def _last_tiles(self) -> list[list[tuple[int, int]]]:
        folded = map(self.program.folded, self.program.phases)
        return [[(label, self.counts[label] - 1) for label in labels] for labels in folded]

    def _panels(self, label: int) -> int:
        return ceil_div(self.counts[label], self.tiling.panel[label])

    def _tiles(self, labels: Sequence[int], panels: Sequence[range]) -> Iterator[Shape]:
        length, counts = self.tiling.panel, self.counts
        for at in self._nested(labels, panels):
            yield from self._nested(
                labels, [range(at[x] * length[x], min((at[x] + 1) * length[x], counts[x])) for x in labels]
            )

    def _nested(self, labels: Sequence[int], ranges: Sequence[range]) -> Iterator[Shape]:
        return self.program.domain.positions(labels, ranges, len(self.counts))

    def _descend(self, number: int, at: Shape, mirrored: bool = False) -> Iterator[Step]:
        phases = self.program.phases
        if phases[number].parent == 0 and not mirrored and (other := self.program.domain.opposite(at)) != at:
            yield from self._descend(number, other, True)
        yield Step(number, at, mirrored)
        for child in phases[number].children:
            if not phases[child].is_carry and child not in self.open_phases and self.is_complete(child, at):
                yield from self._descend(child, at)
