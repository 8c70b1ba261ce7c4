"""Which tiles of its loops a stage's first phase runs on: all of them, or one triangle.

A position is a tile's or a panel's index along each label, and `counts` says how many there are of each.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ooc.blocks.boxes import Shape, ceil_div


@dataclass(frozen=True)
class Domain:
    """Every tile."""

    # Labels whose tiles and panels must have one length, in the order of their loops.
    tied: tuple[int, ...] = ()
    # What `explain` says of it.
    name: ClassVar[str] = ""
    # How many tiles of a result one of its own may stand for.
    images: ClassVar[int] = 1

    def tied_to(self, label: int) -> tuple[int, ...]:
        return self.tied if label in self.tied else (label,)

    def spans(self, labels: Collection[int]) -> bool:
        """Whether loops over `labels` leave out some positions."""
        return bool(self.tied) and self.tied[0] in labels

    def ordered(self, labels: Sequence[int]) -> tuple[int, ...]:
        """An order of loops like `labels` that it can use."""
        tied = iter(self.tied)
        return tuple(next(tied) if label in self.tied else label for label in labels)

    def positions(self, labels: Sequence[int], ranges: Sequence[range], ndim: int) -> Iterator[Shape]:
        """Those within `ranges` along `labels`, the last fastest. They are 0 along the other labels."""
        at = [0] * ndim
        for flat in range(math.prod(map(len, ranges))):
            for label, positions in zip(reversed(labels), reversed(ranges), strict=True):
                flat, i = divmod(flat, len(positions))
                at[label] = positions[i]
            yield tuple(at)

    def count(self, labels: Collection[int], counts: Shape) -> int:
        """How many positions loops over `labels` visit."""
        return math.prod(counts[label] for label in labels)

    def work_share(self, diagonal_share: float, sizes: Shape, tile: Shape) -> float:
        """The average work of its tiles, if those on a diagonal take that share of a full tile's."""
        return 1

    def opposite(self, at: Shape) -> Shape:
        """The position whose result is the transpose of that at `at`, or else `at`."""
        return at

    def passes(self, full: float, labels: Collection[int], others: Sequence[Collection[int]]) -> float:
        """The passes over a load along `labels`, of which every tile would take `full`.

        `others` has the labels of each load with tiles of the same array and shape.
        """
        return full


@dataclass(frozen=True)
class Triangle(Domain):
    """The tiles on and below the diagonal of two labels, rows and columns, in which folds are symmetric."""

    name = "one triangle"
    images = 2

    def positions(self, labels: Sequence[int], ranges: Sequence[range], ndim: int) -> Iterator[Shape]:
        row, column = self.tied
        return (at for at in super().positions(labels, ranges, ndim) if at[row] >= at[column])

    def count(self, labels: Collection[int], counts: Shape) -> int:
        full, side = super().count(labels, counts), counts[self.tied[0]]
        return full // side * (side + 1) // 2 if self.spans(labels) else full

    def work_share(self, diagonal_share: float, sizes: Shape, tile: Shape) -> float:
        side = ceil_div(sizes[self.tied[0]], max(tile[self.tied[0]], 1))
        return (side - 1 + 2 * diagonal_share) / (side + 1)

    def opposite(self, at: Shape) -> Shape:
        row, column = self.tied
        return tuple(at[column] if x == row else at[row] if x == column else n for x, n in enumerate(at))

    def passes(self, full: float, labels: Collection[int], others: Sequence[Collection[int]]) -> float:
        row, column = self.tied
        if not full or (row in labels) == (column in labels):
            return full
        # On the diagonal the tiles of the columns are those of the rows, whose loop comes first.
        return (full + 1) / 2 - (column in labels and any(row in x and column not in x for x in others))


FULL = Domain()
