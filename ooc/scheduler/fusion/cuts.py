"""Group a graph into stages, and decide which values are computed first and kept ("cut").

`(a @ b).max(1)` of two 16384 x 16384 float32 matrices needs no cut. Each tile of the product goes straight
into the maxima, so it is one stage, and the product's 1.07 GB are never written. With `c = a @ b`,
`c - c.max(1, keepdims=True)` is different, because the maxima must be complete before the subtraction:

1. The maxima are cut, which gives two stages that would both compute `c`.
2. Computing `c` again takes about 55 s, and writing it and reading it twice about 4 s. So `c` is cut too.
3. The stages of `c` and of the maxima remain apart, since one needs the other. Stages that need nothing
   of each other, and share a load or a fold, are merged into one pass.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ooc import graph
from ooc.graph import Apply, Node, Source, View
from ooc.kernel import Fold, Tile
from ooc.scheduler.fusion.draft import Draft, Term, draft_of
from ooc.scheduler.fusion.inlining import inlined
from ooc.scheduler.fusion.runs import Runs
from ooc.scheduler.fusion.shifts import Halos, Shift, tile_bytes
from ooc.scheduler.machine import Machine
from ooc.work import Work

# Compile time grows faster than the number of operations in a kernel.
_MOST_OPERATIONS = 100
# Reading recurses through the moves above a source.
_MOST_READ_PATHS = 48
# These two keep the time of planning in proportion to the size of the graph.
_MOST_ROUNDS, _MERGE_CANDIDATES = 4, 3

# Which stages that share work are joined: also those whose loops differ by a short axis, only those
# with the same loops, or none.
Merge = Literal["widely", "strictly", "never"]


@dataclass(frozen=True)
class Fusion:
    # The job's outputs, then the intermediate results. A stage's results are positions here.
    values: list[Node]
    # The position of each value that later stages read.
    kept: dict[Node, int]
    # In an order in which they can run.
    drafts: list[Draft]
    # The positions that each of them reads.
    needs: list[set[int]]
    # The places of the cut nodes in a walk of the graph.
    cuts: tuple[int, ...]
    # How long a lane may be; 0 for no lanes. See `draft.py`.
    lane_bytes: int


def fuse(
    runs: Runs,
    machine: Machine,
    cut: Iterable[Node] = (),
    *,
    merge: Merge = "widely",
    lane_bytes: int = 0,
) -> Fusion:
    """The stages that compute `runs.outputs`, with at least the values in `cut` kept."""
    nodes, needed = runs.nodes, {*cut, *runs.cuts()}
    _cut_what_must_be_read(nodes, needed)
    cuts, has_totals = _with_long_kernels_cut(nodes, needed, machine), False
    for remaining in reversed(range(_MOST_ROUNDS)):
        fusion = _stages(runs, cuts, merge, lane_bytes)
        repeated = _worth_keeping(fusion.drafts, machine) - cuts
        if not has_totals and (totals := _running_totals(nodes, fusion.drafts, needed, cuts | repeated)):
            # What they add up may need no cuts of its own any more.
            cuts, has_totals = _with_long_kernels_cut(nodes, needed | totals, machine), True
            continue
        if not repeated:
            return fusion
        cuts |= (
            repeated
            if remaining
            else {n for n in nodes if isinstance(n, Apply) and isinstance(n.kernel, Fold)}
        )
    return _stages(runs, cuts, merge, lane_bytes)


def fuse_as_before(
    runs: Runs, cuts: Iterable[int], lane_bytes: int, merges: Sequence[Sequence]
) -> Fusion | None:
    """The stages that had these cuts, lanes and `Draft.merges`, or None if they are no longer possible."""
    apart = _drafts(runs, {runs.nodes[place] for place in cuts}, lane_bytes)
    unused = {d.results[0].slot: (d, needs) for d, needs in zip(apart.drafts, apart.needs, strict=True)}

    def merged(slot: int, *absorbed: Sequence) -> tuple[Draft, set[int]]:
        draft, needs = unused.pop(slot)
        for other, other_needs in itertools.starmap(merged, absorbed):
            if not draft.absorb(other, widen=True, at_any_cost=True):
                raise KeyError(other.results[0].slot)
            needs |= other_needs
        return draft, needs

    try:
        stages = list(itertools.starmap(merged, merges))
    except KeyError:
        return None
    return None if unused else replace(apart, drafts=[d for d, _ in stages], needs=[n for _, n in stages])


def _cut_what_must_be_read(nodes: list[Node], cuts: set[Node]) -> None:
    """Moves other than views happen while reading, so their operands have to exist."""
    paths: dict[Node, int] = {}
    for node in nodes:
        if isinstance(node, Apply | Source | View):
            continue
        operands = [graph.unview(x)[0] for x in node.operands]
        cuts.update(x for x in operands if isinstance(x, Apply) or paths.get(x, 0) > _MOST_READ_PATHS)
        paths[node] = 1 + sum(sorted(0 if x in cuts else paths.get(x, 0) for x in operands)[-2:])


def _with_long_kernels_cut(nodes: list[Node], given: set[Node], machine: Machine) -> set[Node]:
    """Cut where a kernel would hold too many operations, at an operand with many under it and few bytes.

    Also cut under a shift whose window, with those below it, would be too wide for the machine's tiles.
    """
    cuts = set(given)
    halos = Halos(cuts, tile_bytes(machine))
    # The operations that a kernel ending at each node would hold.
    cones: dict[Node, frozenset[int]] = {}
    last_use = {x: node for node in nodes for viewed in node.operands for x in [graph.unview(viewed)[0]]}

    def cone(x: Node) -> frozenset[int]:
        return (x not in cuts and cones.get(x)) or frozenset([hash(x)] if x.size > 1 else [])

    for node in nodes:
        if not isinstance(node, Apply):
            continue
        inner = [graph.unview(x)[0] for x in node.operands]
        is_shift = isinstance(node.kernel, Shift)
        # Between two steps of a stencil there is one value to keep, and within a step there are several.
        if is_shift and (halos.too_wide(node) or len(cone(inner[0])) > _MOST_OPERATIONS * 3 // 4):
            cuts.update(inner)
        while True:
            # A shift only moves an index.
            members = inlined(node, cone) - {hash(node) if is_shift else None}
            fused = [x for x in inner if x in cones and x not in cuts]
            if len(members) <= _MOST_OPERATIONS or not fused:
                break
            cuts.add(max(fused, key=lambda x: len(cones[x]) ** 2 / math.sqrt(x.nbytes + 1)))
        halos.add(node)
        if not isinstance(node.kernel, Fold):
            cones[node] = members
        for x in inner:
            if last_use[x] == node:
                cones.pop(x, None)
    return cuts


def _stages(runs: Runs, cuts: set[Node], merge: Merge, lane_bytes: int) -> Fusion:
    while True:
        fusion = _drafts(runs, cuts, lane_bytes)
        # One draft may have fused a value before another found that it has to be cut.
        if not any(
            term.node in cuts and term.node != fusion.values[draft.results[0].slot]
            for draft in fusion.drafts
            for term in draft.costly_terms()
        ):
            break
    drafts, needs = fusion.drafts, fusion.needs
    for late in (True, False) if merge != "never" else ():
        drafts, needs = _merged(drafts, needs, late, merge == "widely")
    return replace(fusion, drafts=drafts, needs=needs)


def _drafts(runs: Runs, cuts: set[Node], lane_bytes: int) -> Fusion:
    """A stage for each output, and for each cut that they need. Those of one run share a stage."""
    values = list(runs.outputs)
    slots: dict[Node, list[int]] = defaultdict(list)
    for slot, node in enumerate(runs.outputs):
        slots[node].append(slot)
    kept: dict[Node, int] = {}
    needed: set[Node] = set()
    drafts: list[Draft] = []
    needs: list[list[Node]] = []

    def add(draft: Draft, root: Node | None = None) -> None:
        loads = [term.node for term in draft.terms if term.loaded]
        under = graph.walk(loads, lambda n: n.operands if n == root or n not in cuts else ())
        drafts.append(draft)
        needs.append([x for x in under if x in cuts and x != root])
        needed.update(needs[-1])

    # Consumers come first, so whether a value is cut and still needed is settled before its turn.
    for node in reversed(runs.order):
        if node in needed:
            if node not in slots:
                slots[node].append(len(values))
                values.append(node)
            kept[node] = slots[node][0]
        if node not in runs.anchors:
            for slot in slots.get(node, ()):
                add(draft_of(node, slot, cuts, lane_bytes), node)
        elif node == (anchors := runs.anchors[node])[0] and any(x in slots for x in anchors):
            add(runs.draft({slot: x for x in anchors for slot in slots.get(x, ())}))
    drafts.reverse()
    requires = [{kept[x] for x in wanted} for wanted in reversed(needs)]
    places = tuple(i for i, node in enumerate(runs.nodes) if node in cuts)
    return Fusion(values, kept, drafts, requires, places, lane_bytes)


def _merged(
    drafts: list[Draft], requires: list[set[int]], late: bool, widen: bool
) -> tuple[list[Draft], list[set[int]]]:
    """Join stages that share work and stand equally far from the end (or start), so none needs the other."""
    maker = {result.slot: i for i, draft in enumerate(drafts) for result in draft.results}
    level = [0] * len(drafts)
    for i in reversed(range(len(drafts))) if late else range(len(drafts)):
        for j in (maker[slot] for slot in requires[i]):
            if late:
                level[j] = min(level[j], level[i] - 1)
            else:
                level[i] = max(level[i], level[j] + 1)
    joined: list[Draft] = []
    joined_requires: list[set[int]] = []
    sharers: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    for i in sorted(range(len(drafts)), key=level.__getitem__):
        draft = drafts[i]
        by_worth = sorted(() if draft.is_run else draft.terms, key=lambda t: (t.loaded, -t.node.nbytes))
        keys = list(dict.fromkeys((level[i], term.shared) for term in by_worth if term.shared))
        candidates = dict.fromkeys(j for key in keys for j in sharers[key][-_MERGE_CANDIDATES:])
        home = next(
            (j for j in list(candidates)[: 2 * _MERGE_CANDIDATES] if joined[j].absorb(draft, widen)), None
        )
        if home is None:
            home = len(joined)
            joined.append(draft)
            joined_requires.append(set())
        joined_requires[home] |= requires[i]
        for key in keys:
            if home not in sharers[key][-_MERGE_CANDIDATES:]:
                sharers[key].append(home)
    return joined, joined_requires


def _worth_keeping(drafts: list[Draft], machine: Machine) -> set[Node]:
    """The costly values that are computed more than once, where keeping them would be quicker."""
    places: dict[bytes, dict[tuple, tuple[Draft, Term]]] = defaultdict(dict)
    results: dict[bytes, set[Node]] = defaultdict(set)
    for i, draft in enumerate(drafts):
        for term in draft.costly_terms():
            places[term.call.call][i, term.binding] = draft, term
            results[term.call.call].add(term.node)
    keep: set[Node] = set()
    # Outer values first: once one is kept, what lies under it is no longer repeated.
    covered: set[bytes] = set()
    for call in sorted(places, key=lambda c: -_height(*next(iter(places[c].values())))):
        uses = len(places[call])
        if uses < 2 or call in covered:
            continue
        draft, term = next(iter(places[call].values()))
        under = _under(draft, term)
        again = sum(machine.rates.seconds(_work(t, machine)) for t in under)
        nbytes = sum(node.nbytes for node in results[call])
        if (uses - 1) * again > machine.rates.seconds(Work(written_bytes=nbytes, read_bytes=uses * nbytes)):
            keep |= results[call]
            covered.update(t.call.call for t in under if not t.loaded)
    return keep


def _running_totals(nodes: list[Node], drafts: list[Draft], given: set[Node], kept: set[Node]) -> set[Node]:
    """Elementwise values that three or more stages compute from kept ones which are together larger.

    Otherwise every layer of a residual network would read and add up what all those before it made.
    """
    stages = Counter(x for d in drafts if not d.is_run for x in {t.node for t in d.terms if not t.loaded})
    totals: set[Node] = set()
    parts: dict[Node, frozenset[Node]] = {}
    for node in nodes:
        if isinstance(node, Apply) and node.kernel.fuses and node not in given:
            inner = (graph.unview(x)[0] for x in node.operands)
            parts[node] = frozenset().union(*(parts.get(x, [x] * (x in kept or x in totals)) for x in inner))
            if stages[node] > 2 and sum(x.nbytes for x in parts[node]) > 1.5 * node.nbytes:
                totals.add(node)
                del parts[node]
    return totals


def _under(draft: Draft, term: Term) -> set[Term]:
    found, stack = {term}, [term]
    while stack:
        new = set(draft.terms[stack.pop()]) - found
        found |= new
        stack.extend(new)
    return found


def _height(draft: Draft, term: Term) -> int:
    return len(_under(draft, term))


def _work(term: Term, machine: Machine) -> Work:
    """Of the whole term, as if it were one tile."""
    if term.loaded:
        return Work(read_bytes=term.node.nbytes)
    node = term.call
    dtypes = tuple(x.dtype for x in node.operands)
    tile = Tile(node.labels, dtypes, node.sizes, node.ndim, node.scanned, machine.platform, machine.precision)
    return node.kernel.routed(tile, machine.features, may_call_python=True).work(tile)
