"""Find the resident runs of a graph: stretches of operations on small values, each to be one compiled call.

A layer of a transformer is some ten stages if each reduction and reshape ends one, though all its values
fit in memory. As runs it is four, one for each matrix of weights, and they are the same four in every layer.

1. A node is *resident* if it and its operands are small. The others are streamed, as in any job.
2. An *anchor* is a resident node that is computed once: a kernel that is more than elementwise, an output,
   or a value that several use and that is cheaper to keep than what it is made of, such as the residual
   stream. Other resident nodes are computed in each stage that needs them.
3. An anchor stands one *level* above what it needs if it takes a large load or the result of a streamed
   node, and on the same level otherwise. The anchors of a level fill runs in order, as far as memory allows.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ooc import graph
from ooc.graph import Apply, Concat, Node, Reshape, Slice, View
from ooc.scheduler.fusion.draft import Draft, Result, Term
from ooc.scheduler.fusion.inlining import inlined
from ooc.scheduler.machine import Machine
from ooc.scheduler.run import Run, is_fused, whole_tile

# A resident value takes at most this share of the memory, and a run's values together so many times that.
_VALUE_SHARE, _VALUES_IN_A_RUN = 8, 5
# Reading less than this is not worth a stage of its own.
_LARGE_BYTES = 2**20
# Compile time grows faster than the number of operations: in one value, in a run, and in what several
# stages each compute again.
_MOST_INLINED, _MOST_OPERATIONS, _MOST_REPEATED_OPERATIONS = 200, 600, 40
# A job with fewer places where a stage would end gains little, and its small steps fuse with its large ones.
_FEWEST_ENDS = 8


def resident_bytes(outputs: Sequence[Node], machine: Machine) -> int:
    """How large a resident value may be, or 0 for a job that is better without runs."""
    memory = min(machine.memory, machine.device_memory or machine.memory)
    # Above the size of the caches, tiles are faster than whole values even where memory is plentiful.
    limit = min(memory // _VALUE_SHARE, 2 * machine.rates.cached_bytes)
    ends = sum(
        max(x.nbytes for x in (node, *node.operands)) <= limit
        for node in graph.walk(outputs)
        if not is_fused(node) or (_is_move(node) and any(isinstance(x, Apply) for x in _inner(node)))
    )
    # A run is one task, which workers could not share.
    return limit if ends >= _FEWEST_ENDS and not machine.parallel else 0


def _inner(node: Node) -> list[Node]:
    return [graph.unview(x)[0] for x in node.operands]


def _is_move(node: Node) -> bool:
    """A gather is left to reading, which checks its positions."""
    return isinstance(node, Slice | Reshape) or (
        isinstance(node, Concat) and all(x.dtype == node.dtype for x in node.operands)
    )


class _Cone(NamedTuple):
    """The resident nodes that are computed again wherever a value is used, and what they start from."""

    operations: frozenset[Node]
    starts: frozenset[Node]


@dataclass
class _Group:
    level: int
    anchors: list[Node] = field(default_factory=list)
    operations: int = 0
    # What it would hold in memory, were nothing freed.
    values: set[Node] = field(default_factory=set)
    nbytes: int = 0


class Runs:
    """The runs under `outputs`, of values of at most `limit` bytes. With a limit of 0 there are none."""

    def __init__(self, outputs: Sequence[Node], machine: Machine, limit: int = 0) -> None:
        self.outputs, self.nodes = outputs, graph.walk(outputs)
        self.limit, self._machine, self._large = limit, machine, min(_LARGE_BYTES, limit // 4)
        self.resident: set[Node] = set()
        # The anchors of each anchor's run.
        self.anchors: dict[Node, list[Node]] = {}
        # The nodes in an order in which stages can run, with each run's anchors together.
        self.order = self.nodes
        self._drafts: dict[tuple, Draft] = {}
        if limit:
            self._outputs, self._computed = set(outputs), set[Node]()
            self._find_resident(self.nodes)
            self._group(self.nodes)

    def _find_resident(self, nodes: list[Node]) -> None:
        for node in nodes:
            if isinstance(node, Apply) or not self._computed.isdisjoint(node.operands):
                self._computed.add(node)
                if self._fits(node):
                    self.resident.add(node)

    def _fits(self, node: Node) -> bool:
        operands = _inner(node) if is_fused(node) else node.operands
        if not all(0 < x.nbytes <= self.limit for x in (node, *operands)):
            return False
        if not isinstance(node, Apply):
            return isinstance(node, View) or _is_move(node)
        if is_fused(node):
            return True
        tile = whole_tile(node, self._machine.platform, self._machine.precision)
        kernel = node.kernel.routed(tile, self._machine.features, may_call_python=False)
        return not kernel.calls_python and kernel.scratch(tile) <= 2 * self.limit

    def _users(self, nodes: list[Node]) -> tuple[Counter[Node], set[Node], set[Node]]:
        """How many nodes use each node, which ones a run needs, and which ones a streamed node needs."""
        uses, for_runs, for_streams = Counter[Node](), set[Node](), set[Node]()
        for node in reversed(nodes):
            inner = set(_inner(node))
            uses.update(inner)
            is_large = node.nbytes >= self._large
            if node in self._outputs and not is_large:
                for_runs.add(node)
            if node in self.resident and node not in for_runs and not is_fused(node):
                if is_large and node.nbytes > sum(x.nbytes for x in inner):
                    # Such as the gradient of a matrix, whose tiles are best used as they are made.
                    self.resident.remove(node)
                else:
                    for_runs.add(node)
            if node in self.resident and node in for_runs:
                for_runs |= inner
            is_streamed = node in for_streams or (is_large and node in self._outputs)
            if node not in self.resident or (is_fused(node) and is_streamed):
                for_streams |= inner
        return uses, for_runs, for_streams

    def _group(self, with_views: list[Node]) -> None:
        nodes = [node for node in with_views if not isinstance(node, View) or node in self._outputs]
        uses, for_runs, for_streams = self._users(nodes)
        levels: dict[Node, int] = {}
        cones: dict[Node, _Cone] = {}
        groups: dict[int, list[_Group]] = defaultdict(list)
        # What XLA would compile for each fused node of a level, be it an anchor or not.
        code: dict[int, dict[Node, frozenset[int]]] = defaultdict(lambda: defaultdict(frozenset))
        for node in nodes:
            inner = _inner(node)
            if node not in for_runs and any(self._is_large(x) and x not in self.resident for x in inner):
                self.resident.discard(node)
            if node not in self.resident:
                levels[node] = max((levels[x] for x in inner), default=0)
                continue
            level = max(levels[x] + (x in self._computed and x not in self.resident) for x in inner)
            cone = _Cone(
                frozenset([node]).union(*(cones[x].operations for x in inner if x in cones)),
                frozenset().union(*(cones[x].starts if x in cones else [x] for x in inner)),
            )
            own_code = inlined(node, code[level].__getitem__)
            if is_fused(node):
                code[level][node] = own_code
            ends_level = len(own_code) > _MOST_INLINED
            if (
                not is_fused(node)
                or ends_level
                or (node in self._outputs and node in for_runs)
                # A stage that streams can move only what it reads.
                or (_is_move(node) and node in for_streams)
                or len(cone.operations) > _MOST_REPEATED_OPERATIONS
                or (
                    uses[node] > 1 and sum(x.nbytes for x in cone.starts & self._computed) > 1.5 * node.nbytes
                )
            ):
                loads = {x for x in cone.starts - self._computed if self._is_large(x)}
                level += bool(loads - groups[level][-1].values if groups[level] else loads)
                if len(self._add(node, cone, len(own_code), level, groups[level]).anchors) == 1:
                    # The new run reads the anchors of those before it.
                    for x in code[level].keys() - cones.keys() - {node}:
                        del code[level][x]
            else:
                cones[node] = cone
            levels[node] = level + ends_level

        places = {
            x: (run.level, i) for runs in groups.values() for i, run in enumerate(runs) for x in run.anchors
        }

        def place(node: Node) -> tuple[int, int]:
            level = levels[graph.unview(node)[0]] if node in self._computed else -1
            return places.get(node, (level, len(nodes)))

        self.order = sorted(with_views, key=place)

    def _is_large(self, node: Node) -> bool:
        return node.nbytes >= self._large

    def _add(self, anchor: Node, cone: _Cone, operations: int, level: int, groups: list[_Group]) -> _Group:
        values = {anchor, *cone.starts, *(() if is_fused(anchor) else _inner(anchor))}

        def added_bytes(group: _Group) -> int:
            return sum(x.nbytes for x in values - group.values)

        if (
            not groups
            or groups[-1].nbytes + added_bytes(groups[-1]) > _VALUES_IN_A_RUN * self.limit
            or groups[-1].operations + operations > _MOST_OPERATIONS
        ):
            groups.append(_Group(level))
        group = groups[-1]
        group.nbytes += added_bytes(group)
        group.values |= values
        group.operations += operations
        group.anchors.append(anchor)
        self.anchors[anchor] = group.anchors
        return group

    def cuts(self) -> set[Node]:
        """The anchors, and the streamed values that runs may read."""
        under = graph.walk(self.anchors, lambda node: _inner(node) if node in self.resident else ())
        streamed = (x for x in under if isinstance(x, Apply) and x not in self.resident)
        return {*(x for x in self.anchors if not isinstance(x, View)), *streamed}

    def draft(self, results: Mapping[int, Node]) -> Draft:
        """The stage that computes anchors of one run, each into its slot."""
        key = tuple(results.items())
        if key not in self._drafts:
            self._drafts[key] = self._new_draft(results)
        return self._drafts[key]

    def _new_draft(self, results: Mapping[int, Node]) -> Draft:
        wanted = list(dict.fromkeys(results.values()))
        own = self.anchors[wanted[0]]

        def operands(node: Node) -> list[Node]:
            return _inner(node) if node in self.resident and self.anchors.get(node, own) is own else []

        inputs = [x for x in graph.walk(wanted, operands) if not operands(x)]
        draft = Draft(is_run=True)
        loads = tuple(Term(x, tuple(map(draft.new_label, x.shape)), True) for x in inputs)
        binding = tuple(label for load in loads for label in load.binding)
        calls = graph.apply_many(
            Run.of(wanted, inputs, self._machine.features),
            inputs,
            [[(i, axis) for axis in range(x.ndim)] for i, x in enumerate(inputs)],
            (),
            [x.dtype for x in wanted],
        )
        draft.terms = dict.fromkeys(loads, ()) | {Term(call, binding, False): loads for call in calls}
        for slot, node in results.items():
            term, labels = Term(calls[wanted.index(node)], binding, False), map(draft.new_label, node.shape)
            draft.results.append(Result(slot, term, tuple(labels), (frozenset(),)))
        draft.whole = set(range(len(draft.sizes)))
        return draft
