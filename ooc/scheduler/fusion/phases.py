"""Turn a draft into a program: its phases, each one compiled kernel, and the inputs that they load.

A phase is made for each set of loops on the draft's path. `(a @ b).max(1)` gets three:

    over i, j, k   load a tile of `a` and one of `b`, and add their product to the total at (i, j)
    over i, j      when the last k is in: finish that total, and fold it into the maxima at i
    over i         when the last j is in: finish those maxima, and write them

So a fold's state belongs to the phase that finishes it, and its step runs in that phase's parent.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from ooc import graph
from ooc.graph import Node
from ooc.kernel import Elementwise, Fold, Scan
from ooc.scheduler.decoding import undecoded
from ooc.scheduler.domain import FULL, Domain, Triangle
from ooc.scheduler.fusion.draft import Draft, Term, rename
from ooc.scheduler.program import Call, Load, Phase, Program, Ref, Write

Path = tuple[frozenset[int], ...]


@dataclass
class _PhaseTerms:
    """The terms of one phase. The results of one call are one entry, under the first of them."""

    loads: dict[Term, None] = field(default_factory=dict)
    stateful: dict[tuple, Term] = field(default_factory=dict)
    calls: dict[tuple, Term] = field(default_factory=dict)

    def ref(self, term: Term) -> Ref:
        if term.loaded:
            return list(self.loads).index(term), 0
        return len(self.loads) + [*self.stateful, *self.calls].index(_call_key(term)), term.call.index


def _call_key(term: Term) -> tuple:
    return term.call.call, term.binding, term.windows


def _place(draft: Draft, whole: Set[int], by_path: dict[Path, _PhaseTerms], term: Term, path: Path) -> None:
    """Add `term` to the phase at `path`, and what it needs to that phase or the one that feeds it."""
    placed = by_path[path]
    if term.loaded:
        placed.loads[term] = None
    elif _call_key(term) not in placed.stateful and _call_key(term) not in placed.calls:
        folds = any(term.binding[label] not in whole for label in term.call.folded)
        for arg in draft.terms[term]:
            _place(draft, whole, by_path, arg, path[:-1] if folds else path)
        (placed.stateful if folds else placed.calls)[_call_key(term)] = term


def into_program(
    draft: Draft, known: Mapping[Node, Node], unsplit: Set[int] = frozenset()
) -> tuple[Program, tuple[Node, ...]]:
    """The structure and inputs of a stage. `known` has a source for each value of an earlier stage.

    The labels in `unsplit` count as whole. A fold over whole labels needs no phase of its own.
    """
    whole = draft.whole | unsplit
    by_path: dict[Path, _PhaseTerms] = {}

    paths = [tuple(dict.fromkeys(space - whole for space in result.path)) for result in draft.results]
    for result, path in zip(draft.results, paths, strict=True):
        for length in range(len(path)):
            by_path.setdefault(path[: length + 1], _PhaseTerms())
        _place(draft, whole, by_path, result.term, path)

    inputs: dict[Node, int] = {}

    def load(term: Term) -> Load:
        (node,) = graph.substitute([term.node], known)
        stored, decode = undecoded(node, term.windows)
        return Load(inputs.setdefault(stored, len(inputs)), term.binding, node.dtype, decode, term.windows)

    def call(term: Term, placed: _PhaseTerms) -> Call:
        node, args = term.call, tuple(map(placed.ref, draft.terms[term]))
        types = tuple(x.dtype for x in node.operands)
        signature = term.binding, node.labels, node.ndim, node.scanned, types, node.dtypes
        return Call(node.kernel, repr(node.kernel), args, *signature, windows=term.windows)

    position = {path: i for i, path in enumerate(by_path)}
    phases: list[Phase] = []
    carries: list[Phase] = []
    for path, placed in by_path.items():
        calls = tuple(call(term, placed) for term in placed.calls.values())
        children = [i for other, i in position.items() if other[:-1] == path]
        for scan in calls:
            if isinstance(scan.kernel, Scan):
                assert scan.scanned is not None
                children.append(len(by_path) + len(carries))
                labels = path[-1] - {scan.binding[scan.scanned]}
                carries.append(Phase(labels, position[path], stateful=(scan,), is_carry=True))
        writes = tuple(
            Write(i, placed.ref(result.term), result.labels, result.term.node.dtype)
            for i, result in enumerate(draft.results)
            if paths[i] == path
        )
        stateful = tuple(call(term, by_path[path[:-1]]) for term in placed.stateful.values())
        loads = tuple(map(load, placed.loads))
        phases.append(
            Phase(path[-1], position.get(path[:-1]), loads, stateful, calls, writes, tuple(children))
        )
    phases += carries
    domain = _domain(draft, phases, list(by_path.values()))
    return Program(tuple(draft.sizes), tuple(phases), domain), tuple(inputs)


def _domain(draft: Draft, phases: list[Phase], by_path: list[_PhaseTerms]) -> Domain:
    first = phases[0]
    if first.writes or len(first.children) != 1 or any(phase.is_carry for phase in phases):
        return FULL
    if any(term.windows for term in draft.terms):
        return FULL
    child = first.children[0]
    for i, j in itertools.combinations(sorted(phases[child].labels), 2):
        together = all((i in phase.labels) == (j in phase.labels) for phase in phases)
        if together and all(
            _is_symmetric(draft, fold, {i: j, j: i}) for fold in by_path[child].stateful.values()
        ):
            return Triangle((i, j))
    return FULL


def _is_symmetric(draft: Draft, fold: Term, swap: Mapping[int, int]) -> bool:
    node = fold.call
    if not (isinstance(node.kernel, Fold) and node.kernel.commutes and len(node.operands) == 2):
        return False
    left, right = ([fold.binding[label] for label in labels] for labels in node.labels)
    if len({draft.sizes[label] for label in swap}) > 1 or set(rename(left, swap)) != set(right):
        return False
    # Elementwise terms are compared by what they compute, since x.T + 1 and (x + 1).T are different nodes.
    forms: dict[tuple, int] = {}
    plain: dict[Term, int] = {}
    swapped: dict[Term, int] = {}
    for term, args in draft.terms.items():
        for numbers, names in ((plain, {}), (swapped, swap)):
            if term.loaded or not isinstance(term.call.kernel, Elementwise):
                form: tuple = term.node, rename(term.binding, names)
            else:
                form = (
                    repr(term.call.kernel),
                    term.call.index,
                    term.node.dtype,
                    *(numbers[arg] for arg in args),
                )
            numbers[term] = forms.setdefault(form, len(forms))
    a, b = draft.terms[fold]
    return swapped[a] == plain[b]
