"""Turn a sketch into phases and the inputs that they load."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from ooc import graph
from ooc.blocks.boxes import ceil_div
from ooc.blocks.reader import Packing
from ooc.graph import Concat, Gather, Node, Slice, Source
from ooc.kernel import Elementwise, Fold, Scan
from ooc.scheduler.sketch import Sketch, Term, rename
from ooc.scheduler.structure import Call, Load, Phase, Ref, Structure, Write

Path = tuple[frozenset[int], ...]


@dataclass
class _Draft:
    """The terms of one phase. The results of one call are one entry, under the first of them."""

    loads: dict[Term, None] = field(default_factory=dict)
    held: dict[tuple, Term] = field(default_factory=dict)
    calls: dict[tuple, Term] = field(default_factory=dict)

    def ref(self, term: Term) -> Ref:
        if term.loaded:
            return list(self.loads).index(term), 0
        return len(self.loads) + [*self.held, *self.calls].index(_call_key(term)), term.call.index


def _call_key(term: Term) -> tuple:
    return term.call.call, term.binding


def _place(made: Sketch, whole: Set[int], drafts: dict[Path, _Draft], term: Term, path: Path) -> None:
    """Add `term` to the phase at `path`, and what it needs to that phase or the one that feeds it."""
    draft = drafts[path]
    if term.loaded:
        draft.loads[term] = None
    elif _call_key(term) not in draft.held and _call_key(term) not in draft.calls:
        folds = any(label is not None and label not in whole for label in term.binding[term.node.ndim :])
        for arg in made.terms[term]:
            _place(made, whole, drafts, arg, path[:-1] if folds else path)
        (draft.held if folds else draft.calls)[_call_key(term)] = term


def assemble(
    made: Sketch, known: Mapping[Node, Node], unsplit: Set[int] = frozenset()
) -> tuple[Structure, tuple[Node, ...]]:
    """The structure and inputs of a stage. `known` has a source for each value of an earlier stage.

    The labels in `unsplit` count as whole. A fold over whole labels needs no phase of its own.
    """
    whole = made.whole | unsplit
    drafts: dict[Path, _Draft] = {}

    paths = [tuple(dict.fromkeys(space - whole for space in result.path)) for result in made.results]
    for result, path in zip(made.results, paths, strict=True):
        for length in range(len(path)):
            drafts.setdefault(path[: length + 1], _Draft())
        _place(made, whole, drafts, result.term, path)

    inputs: dict[Node, int] = {}

    def load(term: Term) -> Load:
        (node,) = graph.substitute([term.node], known)
        raw, packing = _still_packed(node) or (node, None)
        return Load(
            inputs.setdefault(raw, len(inputs)), term.binding, node.dtype, packing.values if packing else None
        )

    def call(term: Term, draft: _Draft) -> Call:
        node, args = term.call, tuple(map(draft.ref, made.terms[term]))
        types = tuple(x.dtype for x in node.operands)
        signature = term.binding, node.labels, node.ndim, node.scanned, types, node.dtypes
        return Call(node.kernel, repr(node.kernel), args, *signature)

    position = {path: i for i, path in enumerate(drafts)}
    phases: list[Phase] = []
    carries: list[Phase] = []
    for path, draft in drafts.items():
        calls = tuple(call(term, draft) for term in draft.calls.values())
        children = [i for other, i in position.items() if other[:-1] == path]
        for scan in calls:
            if isinstance(scan.kernel, Scan):
                assert scan.scanned is not None
                children.append(len(drafts) + len(carries))
                labels = path[-1] - {scan.binding[scan.scanned]}
                carries.append(Phase(labels, position[path], held=(scan,), is_carry=True))
        writes = tuple(
            Write(i, draft.ref(result.term), result.labels, result.term.node.dtype)
            for i, result in enumerate(made.results)
            if paths[i] == path
        )
        alone = sum(len(other.held) for place, other in drafts.items() if place[:-1] == path[:-1]) == 1
        held = tuple(replace(call(term, drafts[path[:-1]]), alone=alone) for term in draft.held.values())
        loads = tuple(map(load, draft.loads))
        phases.append(Phase(path[-1], position.get(path[:-1]), loads, held, calls, writes, tuple(children)))
    phases += carries
    return Structure(tuple(made.sizes), tuple(phases), _mirror(made, phases, list(drafts.values()))), tuple(
        inputs
    )


def _mirror(made: Sketch, phases: list[Phase], drafts: list[_Draft]) -> tuple[int, int] | None:
    first = phases[0]
    if first.writes or len(first.children) != 1 or any(phase.is_carry for phase in phases):
        return None
    child = first.children[0]
    for i, j in itertools.combinations(sorted(phases[child].labels), 2):
        together = all((i in phase.labels) == (j in phase.labels) for phase in phases)
        if together and all(_is_symmetric(made, fold, {i: j, j: i}) for fold in drafts[child].held.values()):
            return i, j
    return None


def _is_symmetric(made: Sketch, fold: Term, swap: Mapping[int, int]) -> bool:
    node = fold.call
    if not (isinstance(node.kernel, Fold) and node.kernel.commutes and len(node.operands) == 2):
        return False
    left, right = ([fold.binding[label] for label in labels] for labels in node.labels)
    if len({made.sizes[label] for label in swap}) > 1 or set(rename(left, swap)) != set(right):
        return False
    # Elementwise terms are compared by what they compute, since x.T + 1 and (x + 1).T are different nodes.
    forms: dict[tuple, int] = {}
    plain: dict[Term, int] = {}
    swapped: dict[Term, int] = {}
    for term, args in made.terms.items():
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
    a, b = made.terms[fold]
    return swapped[a] == plain[b]


def _still_packed(node: Node) -> tuple[Node, Packing] | None:
    """The packed bytes of `node`, if its moves keep the elements of each byte together."""
    if isinstance(node, Source):
        packing = node.reader.packing
        return (Source((), packing.raw.shape, packing.raw.dtype, packing.raw), packing) if packing else None
    last = node.ndim - 1
    if isinstance(node, Concat) and node.axis != last:
        parts = [_still_packed(x) if x.dtype == node.dtype else None for x in node.operands]
        raws = [part[0] for part in parts if part and parts[0] and part[1].values == parts[0][1].values]
        if parts[0] and len(raws) == len(parts):
            return graph.concat(raws, node.axis, raws[0].dtype), parts[0][1]
    elif isinstance(node, Slice | Gather) and (inner := _still_packed(node.operands[0])):
        raw, packing = inner
        if isinstance(node, Gather):
            return (graph.moved(node, raw), packing) if node.axis != last else None
        start, stop, step = node.ranges[last].start, node.ranges[last].stop, node.ranges[last].step
        if step == 1 and start % packing.per_byte == 0:
            in_bytes = range(start // packing.per_byte, ceil_div(stop, packing.per_byte))
            return graph.sliced(raw, [*node.ranges[:last], in_bytes]), packing
    return None
