"""A stage in the making: an expression with a label on each axis, which can absorb others.

Drafting walks down from a result, and hands each operand the labels of its axes. For `(a @ b).max(1)`
the result has one axis, i. The maximum folds an axis that it calls j, so the product below it is wanted
over (i, j). The product folds k, so `a` is loaded over (i, k) and `b` over (k, j). The draft has four
terms, the two loads and the two folds, and the path {i, j, k}, {i, j}, {i}: the loops in which the
product, the maximum and the write run. In the code, labels are the numbers 0, 1 and 2.

A fold joins the draft only if it is wanted over all the loops around it. In `a - a.mean(0)` the mean
lacks the loop over rows, and would be computed again for every tile of them, so it is cut instead.

Unless those loops are short enough to be taken whole, as a *lane*. If a row of `x` fits, the maxima in
`exp(x - x.max(1, keepdims=True))` lack no loop any more, and fold the very tile that the subtraction uses.
The same rule gives `x.T @ f(x @ w)` one pass over `x`, and keeps the scores of attention in the kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ooc import graph
from ooc.graph import Apply, Node
from ooc.kernel import Window
from ooc.scheduler.program import Binding, Windows, extents, windows_at

# Each phase is a kernel to compile, and each term makes that slower. Drafting recurses once for each
# kernel above a fold, and must not overflow Python's stack.
_MOST_PHASES, _MOST_TERMS, _DEEPEST_FOLD = 4, 160, 100
# An axis that only one of two stages has does not keep them apart if it is short enough to be whole.
_SHORT_AXIS = 256
# A lane may also take whole an axis that has nothing to do with the value, such as the columns of `v` in
# `softmax(q @ k.T) @ v`. That makes every tile wider and saves no read of it, so it has to be short.
_LONGEST_UNRELATED_AXIS = 4096


class Term(NamedTuple):
    node: Node
    # The stage's label for each axis of a load, or for each label of a kernel.
    binding: Binding
    loaded: bool
    windows: Windows = ()

    @property
    def call(self) -> Apply:
        assert isinstance(self.node, Apply)
        return self.node

    @property
    def shared(self) -> bytes | None:
        """What two stages save by doing together: a read, or a kernel that is more than elementwise."""
        if self.node.size <= 1 if self.loaded else self.call.kernel.fuses:
            return None
        digest = self.node.digest if self.loaded else self.call.call
        return graph.digest_of(digest, self.windows) if self.windows else digest

    def renamed(self, names: Mapping[int, int]) -> Term:
        return self._replace(binding=rename(self.binding, names))


class Result(NamedTuple):
    slot: int
    term: Term
    labels: Binding
    # The labels of each phase on the way to it, the first phase's first.
    path: tuple[frozenset[int], ...]


def rename(labels: Iterable[int | None], names: Mapping[int, int]) -> Binding:
    return tuple(None if label is None else names.get(label, label) for label in labels)


class _Index:
    """What merging asks of a draft's terms, so that it need not go through them for each candidate."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self.by_shared: dict[bytes, list[Term]] = {}
        self.largest_load = self.arrays = 0
        self.add(terms)

    def add(self, terms: Iterable[Term]) -> None:
        for term in terms:
            if shared := term.shared:
                self.by_shared.setdefault(shared, []).append(term)
            self.largest_load = max(self.largest_load, term.loaded * term.node.nbytes)
            self.arrays += term.node.ndim > 0


@dataclass
class Draft:
    sizes: list[int] = field(default_factory=list)
    whole: set[int] = field(default_factory=set)
    # Each term with its arguments, which come before it.
    terms: dict[Term, tuple[Term, ...]] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    # Whether an axis was made whole only so that two stages could be joined.
    widened: bool = False
    # The `merges` of each draft that it has absorbed.
    absorbed: tuple[tuple, ...] = ()
    # A resident run is complete as it is. See `runs.py`.
    is_run: bool = False
    # The bytes of its longest lane.
    lane_bytes: int = 0

    @property
    def merges(self) -> tuple:
        """Its history: the slot that it began with, then that of each draft that it absorbed, in order."""
        return self.results[0].slot, *self.absorbed

    @property
    def loops(self) -> frozenset[int]:
        return self.results[0].path[0] - self.whole

    def new_label(self, size: int) -> int | None:
        if size == 1:
            return None
        self.sizes.append(size)
        return len(self.sizes) - 1

    def absorb(self, other: Draft, widen: bool, at_any_cost: bool = False) -> bool:
        """Take on the results of `other`, if the two share work and it pays to run them in one loop.

        `a.sum(0)` and `a.max(1)` both load `a`, so the labels of that load are made the same in both. Loops
        that the shared work does not have are paired by length. With `widen`, a short one that finds no
        partner is taken whole.
        """
        names = self._match(other, at_any_cost)
        if names is None:
            return False
        theirs, mine = other.loops - set(names), self.loops - set(names.values())
        for label in sorted(theirs):
            if twins := [m for m in sorted(mine) if self.sizes[m] == other.sizes[label]]:
                names[label] = twins[0]
                mine -= {twins[0]}
        theirs -= set(names)
        lone = [other.sizes[label] for label in theirs], [self.sizes[label] for label in mine]
        if not at_any_cost and any(math.prod(sizes) > (_SHORT_AXIS if widen else 1) for sizes in lone):
            return False
        unnamed = [label for label in range(len(other.sizes)) if label not in names]
        names |= {label: len(self.sizes) + i for i, label in enumerate(unnamed)}
        terms = {t.renamed(names): tuple(a.renamed(names) for a in args) for t, args in other.terms.items()}
        new = [term for term in terms if term not in self.terms]
        if not at_any_cost and self._index.arrays + sum(term.node.ndim > 0 for term in new) > _MOST_TERMS:
            return False
        self._index.add(new)
        self.sizes += [other.sizes[label] for label in unnamed]
        self.widened |= other.widened or bool(mine | theirs)
        self.whole |= mine | {names[label] for label in other.whole | theirs}
        self.terms |= terms
        self.absorbed += (other.merges,)
        self.lane_bytes = max(self.lane_bytes, other.lane_bytes)
        for slot, term, labels, path in other.results:
            new_path = tuple(frozenset(names[label] for label in space) for space in path)
            self.results.append(Result(slot, term.renamed(names), rename(labels, names), new_path))
        return True

    def _match(self, other: Draft, at_any_cost: bool) -> dict[int, int] | None:
        """Our labels for theirs, such that the costliest terms we share coincide."""
        names: dict[int, int] | None = None
        for term in sorted(other.terms, key=lambda t: (t.loaded, -t.node.nbytes)):
            for twin in self._index.by_shared.get(term.shared or b"", ()):
                if twin.loaded != term.loaded:
                    continue
                pairs = [(a, b) for a, b in zip(term.binding, twin.binding, strict=True) if a is not None]
                tried = {a: b for a, b in pairs if b is not None} | (names or {})
                if all(tried[a] == b for a, b in pairs) and len(set(tried.values())) == len(tried):
                    # Two stages that share only a small operand stay apart: merging them would save one
                    # cheap read, and force both of their large operands into the same tiles.
                    small = term.loaded and term.node.nbytes * 16 < self._index.largest_load
                    if names is None and small and not at_any_cost:
                        return None
                    names = tried
                    break
        return names

    @functools.cached_property
    def _index(self) -> _Index:
        return _Index(self.terms)

    def costly_terms(self) -> Iterator[Term]:
        return (term for term in self.terms if term.shared and not term.loaded)


def draft_of(root: Node, slot: int, cuts: set[Node], lane_bytes: int) -> Draft:
    """The stage that computes `root` from sources and `cuts`. What cannot be fused is added to `cuts`."""
    labelling = _Labelling(root, cuts, lane_bytes)
    term = labelling.term_for(root, labelling.labels, 0, 0)
    labelling.draft.results.append(Result(slot, term, labelling.labels, tuple(reversed(labelling.spaces))))
    return labelling.draft


def _can_overlap(node: Apply, windows: Windows) -> bool:
    """Whether the kernel can make tiles of its result through `windows`, each with no help from the last."""
    in_order = (*node.whole, node.scanned)
    return all(window == Window() or label not in in_order for label, window in enumerate(windows))


def _windows_of(node: Apply, of_result: Windows) -> Windows:
    """The window on each of the kernel's labels."""
    if not (of_result or node.windows):
        return ()
    windows = [*of_result, *[Window()] * (len(node.sizes) - len(of_result))]
    for label, followed, window in node.windows:
        windows[label] = window.under(windows[followed])
    return tuple(windows)


class _Labelling:
    """Walks down from a result. `level` counts the folds above a node, and `depth` all kernels above it."""

    def __init__(self, root: Node, cuts: set[Node], lane_bytes: int) -> None:
        self.root, self.cuts, self.lane_bytes, self.draft = root, cuts, lane_bytes, Draft()
        self.labels = tuple(self.draft.new_label(size) for size in root.shape)
        # The loops at each level, and the labels that each level's folds add for the next.
        self.spaces = [frozenset(label for label in self.labels if label is not None)]
        self._added: list[Binding] = []
        # The labels of axes that a kernel needs whole and its result lacks. Its results share them.
        self._private: dict[tuple[bytes, Binding, int], int | None] = {}
        self._terms: dict[tuple[Node, Binding, int, Windows], Term] = {}

    def term_for(self, node: Node, at: Binding, level: int, depth: int, windows: Windows = ()) -> Term:
        node, axes = graph.unview(node)
        at, windows = tuple(None if axis is None else at[axis] for axis in axes), windows_at(windows, axes)
        if (node, at, level, windows) in self._terms:
            return self._terms[node, at, level, windows]
        term, args = Term(node, at, True, windows), []
        if isinstance(node, Apply) and (node == self.root or node not in self.cuts):
            folded, lacking = node.folded, self.spaces[level] - set(at)
            in_lanes = self._in_lanes(node, folded, lacking)
            folded = [x for x in folded if x not in in_lanes]
            if _can_overlap(node, windows) and self._can_join(node, lacking, folded, in_lanes, level, depth):
                if not node.kernel.fuses:
                    self.draft.whole |= lacking
                binding = self._binding(node, at, folded, in_lanes, level)
                term = Term(node, binding, False, _windows_of(node, windows))
                for x, own in zip(node.operands, node.labels, strict=True):
                    labels, seen = tuple(binding[label] for label in own), windows_at(term.windows, own)
                    args.append(self.term_for(x, labels, level + bool(folded), depth + 1, seen))
            else:
                self.cuts.add(node)
        self.draft.terms.setdefault(term, tuple(args))
        self._terms[node, at, level, windows] = term
        return term

    def _in_lanes(self, node: Apply, folded: list[int], lacking: Set[int]) -> dict[int, int]:
        """For each folded axis of `node`, a label of the same length that its result lacks, if any."""
        free, pairs = sorted(lacking) if self.lane_bytes else [], {}
        for own in folded:
            if twins := [label for label in free if self.draft.sizes[label] == node.sizes[own]]:
                pairs[own] = twins[0]
                free.remove(twins[0])
        return pairs

    def _fits_lane(self, node: Apply, loops: Set[int], in_lanes: Mapping[int, int]) -> bool:
        """Whether to take `loops` whole, so that `node` need not be cut."""
        sizes, itemsize = self.draft.sizes, max(x.dtype.itemsize for x in (node, *node.operands))
        unrelated = math.prod(sizes[label] for label in loops - set(in_lanes.values()))
        length = math.prod(sizes[label] for label in loops | set(in_lanes.values()))
        if length * itemsize > self.lane_bytes or unrelated > min(node.size, _LONGEST_UNRELATED_AXIS):
            return False
        self.draft.lane_bytes = max(self.draft.lane_bytes, length * itemsize)
        return True

    def _can_join(
        self,
        node: Apply,
        lacking: Set[int],
        folded: list[int],
        in_lanes: Mapping[int, int],
        level: int,
        depth: int,
    ) -> bool:
        if node.kernel.fuses:
            return True
        # A loop that the value lacks would compute it again for each tile.
        if (loops := lacking - self.draft.whole) and not self._fits_lane(node, loops, in_lanes):
            return False
        if not (folded or in_lanes or loops):
            return True
        if depth > _DEEPEST_FOLD or len(self.draft.terms) > _MOST_TERMS:
            return False
        if not folded:
            return True
        if level + 1 == _MOST_PHASES:
            return False
        # The folds of one level run in the same loops.
        return level == len(self._added) or extents(self._added[level], self.draft.sizes) == extents(
            folded, node.sizes
        )

    def _binding(
        self, node: Apply, at: Binding, folded: list[int], in_lanes: Mapping[int, int], level: int
    ) -> Binding:
        draft, binding = self.draft, list(at)
        if folded and level == len(self._added):
            self._added.append(tuple(draft.new_label(node.sizes[label]) for label in folded))
            self.spaces.append(
                self.spaces[level] | {label for label in self._added[level] if label is not None}
            )
        for own in range(node.ndim, len(node.sizes)):
            if own in folded or own in in_lanes:
                binding.append(in_lanes[own] if own in in_lanes else self._added[level][folded.index(own)])
                continue
            if any(own == label for label, _, _ in node.windows):
                binding.append(None)
                continue
            if (node.call, at, own) not in self._private:
                self._private[node.call, at, own] = draft.new_label(node.sizes[own])
            binding.append(self._private[node.call, at, own])
        for label, followed, _ in node.windows:
            binding[label] = binding[followed]
        draft.whole.update(bound for own in node.whole if (bound := binding[own]) is not None)
        return tuple(binding)
