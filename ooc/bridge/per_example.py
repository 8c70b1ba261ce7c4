"""Run all that a convolutional network does to each example in one kernel, as a loop over batches would.

Layer by layer, every activation would go to disk and come back for the gradient, and the activations of an
image are many times its size. So the axis of examples is followed from the convolutions on. An equation
that keeps it as a batch axis is *inside*. What leaves is a *total* over the examples, such as a loss or a
weight's gradient, or an *exit*: a value inside that some other equation needs, such as the logits.

All totals come from one fold over the examples, unless some need others first, as in batch normalisation.
Those stand a *level* higher, and their fold computes the earlier layers again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive, Var

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.bridge import expansions, fallback
from ooc.bridge.batch_axes import BatchAxes
from ooc.bridge.equations import Equation, bind, bytes_of, is_key, needed, nested, node_type, values_of
from ooc.bridge.rules.sliding import summing_type
from ooc.graph import Node
from ooc.kernel import Fold, Kernel, Map, Results, State, Tile
from ooc.work import Work

# Computing the convolutions more often than this costs more than writing their results and reading them.
_MOST_REPEATS = 4
# A kernel's temporaries beyond this are mapped afresh for each call (benchmark: cnn).
_REUSED_BYTES = 24 * 2**20
# Its equations stand for kernels, and exist only in the jaxprs that this module makes.
PRIMITIVE = Primitive("ooc_per_example")


class Flat(NamedTuple):
    """A jaxpr without calls."""

    invars: list[Any]
    constvars: list[Any]
    consts: list[Any]
    eqns: list[Equation]
    outvars: list[Any]


class Rewritten(NamedTuple):
    jaxpr: Flat
    # The memory in which all its kernels fit.
    least_bytes: int


def rewritten(closed: Any) -> Rewritten | None:
    """A jaxpr with the same results, in which `PRIMITIVE` does the work on examples, if that pays."""
    jaxpr = getattr(closed, "jaxpr", closed)
    names = {e.primitive.name for outer in jaxpr.eqns for e in (outer, *nested(outer))}
    if jaxpr.effects or "conv_general_dilated" not in names or "pure_callback" in names:
        return None
    flat = Flat(list(jaxpr.invars), [], [], [], [])
    flat.outvars.extend(_inline(closed, flat.invars, flat))
    flat.eqns[:] = needed(flat.eqns, flat.outvars)
    if not all(isinstance(aval, jax.core.ShapedArray) for e in flat.eqns for aval in values_of(e)):
        return None
    try:
        return _Examples(flat).rewritten()
    except fallback.EXPORT_ERRORS:
        return None


def _inline(closed: Any, arguments: Sequence[Any], flat: Flat, source: Any = None) -> list[Any]:
    """Add a jaxpr's equations to `flat`, with new variables, since JAX shares a jaxpr between its calls."""
    jaxpr = getattr(closed, "jaxpr", closed)
    names = dict(zip(jaxpr.invars, arguments, strict=True)) | {x: Var(x.aval) for x in jaxpr.constvars}
    flat.constvars.extend(names[x] for x in jaxpr.constvars)
    flat.consts.extend(getattr(closed, "consts", ()))

    def read(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else names[atom]

    for equation in jaxpr.eqns:
        # The equations of a library's function do not know the user's line, and their call does.
        operands, line = list(map(read, equation.invars)), source or equation.source_info
        if equation.primitive.name in expansions.CALLS:
            results = _inline(expansions.body(equation), operands, flat, line)
        else:
            results = [Var(x.aval) for x in equation.outvars]
            flat.eqns.append(equation.replace(invars=operands, outvars=results, source_info=line))
        names.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


class _Participant(NamedTuple):
    """An equation that runs in the kernels."""

    equation: Equation
    # The axis of examples in each operand, if it has one.
    axes: list[int | None]
    # None for a total.
    batch: BatchAxes | None


def _summed_axes(equation: Equation) -> list[list[int | None]]:
    """For each axis that the equation sums over, its place in each operand."""
    name, p = equation.primitive.name, equation.params
    if name == "reduce_sum":
        return [[axis] for axis in p["axes"]]
    if name == "dot_general":
        return [list(pair) for pair in zip(*p["dimension_numbers"][0], strict=True)]
    if name == "conv_general_dilated" and p["feature_group_count"] == 1:
        return [[order[1] for order in p["dimension_numbers"][:2]]]
    return []


def _terms(equation: Equation) -> int:
    """The multiplications of a convolution or a product."""
    name, p = equation.primitive.name, equation.params
    if name not in ("conv_general_dilated", "dot_general"):
        return 0
    a, b, result = values_of(equation)
    if name == "dot_general":
        return result.size * math.prod(a.shape[axis] for axis in p["dimension_numbers"][0][0])
    return result.size * b.size // b.shape[p["dimension_numbers"][1][0]]


class _Examples:
    """Which equations of a flat jaxpr work on each example alone."""

    def __init__(self, flat: Flat) -> None:
        self.flat, self.count = flat, 0
        self.makers = {x: equation for equation in flat.eqns for x in equation.outvars}
        # The axis of examples in each value inside.
        self.inside: dict[Any, int] = {}
        self.members: dict[int, _Participant] = {}
        # How many kernels have to run, one after another, before a value can be had or computed.
        self.levels: dict[Any, int] = {}
        self.exits: dict[Any, None] = {}
        for equation in flat.eqns:
            self._place(equation)
        self.exits |= dict.fromkeys(x for x in _variables(flat.outvars) if x in self.inside)

    def _place(self, equation: Equation) -> None:
        operands, joins = list(_variables(equation.invars)), self._joins(equation)
        leaving = [] if joins else [x for x in operands if x in self.inside]
        self.exits |= dict.fromkeys(leaving)
        level = max((self.levels.get(x, 0) + (x in leaving) for x in operands), default=0)
        is_total = joins and equation.outvars[0] not in self.inside
        self.levels |= dict.fromkeys(equation.outvars, level + is_total)

    def _joins(self, equation: Equation) -> bool:
        if any(is_key(aval) or 0 in aval.shape for aval in values_of(equation)):
            return False
        known = {
            i: self.inside[x]
            for i, x in enumerate(equation.invars)
            if isinstance(x, Var) and x in self.inside
        }
        if not known and equation.primitive.name == "conv_general_dilated":
            axis = equation.params["dimension_numbers"][0][0]
            length = equation.invars[0].aval.shape[axis]
            self.count = self.count or (length if length > 1 else 0)
            known = {0: axis} if length == self.count else {}
        if not known:
            return False
        for axes in _summed_axes(equation):
            if all(axes[i] == axis for i, axis in known.items()):
                self.members[id(equation)] = _Participant(equation, axes, None)
                return True
        batch, count = BatchAxes(equation), len(equation.invars)
        label, *others = {batch.labels[i][axis] for i, axis in known.items()}
        if label is None or others or any(label not in labels for labels in batch.labels[count:]):
            return False
        axes = [labels.index(label) if label in labels else None for labels in batch.labels]
        self.members[id(equation)] = _Participant(equation, axes[:count], batch)
        self.inside.update(zip(equation.outvars, axes[count:], strict=True))  # type: ignore[arg-type]
        return True

    def rewritten(self) -> Rewritten | None:
        totals: dict[int, list[Any]] = {}
        for member in self.members.values():
            if member.batch is None:
                totals.setdefault(self.levels[member.equation.outvars[0]], []).extend(member.equation.outvars)
        portions = [_Portion(self, results) for results in (*totals.values(), *([x] for x in self.exits))]
        once = sum(_terms(member.equation) for member in self.members.values())
        if not once or sum(portion.terms for portion in portions) > _MOST_REPEATS * once:
            return None
        if sum(portion.inner_bytes for portion in portions) < 4 * sum(bytes_of(x.aval) for x in self.exits):
            # Little stays inside, as for one convolution by itself.
            return None
        # A portion takes its operands from outside at its own level or below, and gives results to the next.
        placed = [(self.levels[e.outvars[0]], 0, e) for e in self.flat.eqns if id(e) not in self.members]
        placed += [
            (self.levels[portion.results[0]] - portion.folds, 1, portion.equation()) for portion in portions
        ]
        equations = [equation for *_, equation in sorted(placed, key=lambda each: each[:2])]
        return Rewritten(self.flat._replace(eqns=equations), max(portion.least_bytes for portion in portions))


def _variables(atoms: Iterable[Any]) -> Iterator[Any]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def _copies(equation: Equation) -> int:
    """How many times the size of its operands an equation takes in temporaries."""
    if equation.primitive.name.startswith("select_and"):
        # The gradient of a largest value finds its position along each axis, and scatters.
        return 4
    # A convolution may copy its operands into another layout.
    return 1 if _terms(equation) else 0


class _Portion:
    """What one kernel computes: totals, or one exit."""

    def __init__(self, examples: _Examples, results: list[Any]) -> None:
        self.examples, self.results, self.folds = examples, results, results[0] not in examples.inside
        live, self.members = set(results), list[_Participant]()
        for member in reversed(examples.members.values()):
            if not live.isdisjoint(member.equation.outvars):
                live.update(x for x in _variables(member.equation.invars) if x in examples.inside)
                self.members.append(member)
        self.members.reverse()
        # The values that it takes from outside, each with its axis of examples.
        self.operands = list(
            dict.fromkeys(
                (source, axis)
                for member in self.members
                for use in zip(member.equation.invars, member.axes, strict=True)
                for source, axis, _ in [self._source(*use)]
                if isinstance(source, Var) and source not in examples.inside
            )
        )
        self.terms = sum(_terms(member.equation) for member in self.members)
        made = [x for member in self.members for x in member.equation.outvars if x in examples.inside]
        self.inner_bytes = sum(bytes_of(x.aval) for x in made)
        self.weight_bytes = sum(bytes_of(x.aval) for x, axis in self.operands if axis is None)
        self.total_bytes = sum(bytes_of(x.aval) for x in results) * self.folds
        self.example_bytes = self._most_held() // examples.count
        streamed = [x for x, axis in self.operands if axis is not None] + results * (not self.folds)
        tile_bytes = self.example_bytes + 4 * sum(bytes_of(x.aval) for x in streamed) // examples.count
        self.least_bytes = 3 * self.weight_bytes + 6 * self.total_bytes + 2 * tile_bytes

    def _source(self, atom: Any, axis: int | None) -> tuple[Any, int | None, Equation | None]:
        """A value that is only repeated for each example is repeated inside, where XLA need not store it."""
        maker = None if isinstance(atom, Literal) else self.examples.makers.get(atom)
        if axis is None or not maker or maker.primitive.name != "broadcast_in_dim":
            return atom, axis, None
        repeats = axis not in maker.params["broadcast_dimensions"]
        return (maker.invars[0], None, maker) if repeats else (atom, axis, None)

    def _most_held(self) -> int:
        """The most bytes that the values inside take at one time, if none were fused away."""
        inside = self.examples.inside
        last_use = {x: m for m in self.members for x in _variables(m.equation.invars) if x in inside}
        held = most = 0
        for member in self.members:
            held += sum(bytes_of(x.aval) for x in member.equation.outvars if x in inside)
            own = {x for x in _variables(member.equation.invars) if x in inside}
            most = max(most, held + _copies(member.equation) * sum(bytes_of(x.aval) for x in own))
            held -= sum(bytes_of(x.aval) for x in own if last_use[x] is member)
        # XLA takes another order, in which the weights' gradients come late and their operands wait.
        return most * 3 // 2

    def _evaluate(self, real: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        """The results for a tile of examples, of which the first `real` count towards totals."""
        known = dict(zip(self.operands, arrays, strict=True))
        length = next(x.shape[axis] for (_, axis), x in known.items() if axis is not None)

        def read(atom: Any, axis: int | None) -> Any:
            source, own_axis, broadcast = self._source(atom, axis)
            x = source.val if isinstance(source, Literal) else known[source, own_axis]
            if broadcast is None:
                return x
            shape = [length if i == axis else n for i, n in enumerate(atom.aval.shape)]
            return bind(broadcast, [x], broadcast.params | {"shape": tuple(shape)})[0]

        for equation, axes, batch in self.members:
            given = list(map(read, equation.invars, axes))
            if batch:
                made = batch.call(given)
            else:
                masks = (
                    lax.broadcasted_iota(np.int32, x.shape, cast(int, i)) < real
                    for x, i in zip(given, axes, strict=True)
                )
                made = bind(
                    equation,
                    [lax.select(mask, x, jnp.zeros_like(x)) for mask, x in zip(masks, given, strict=True)],
                )
            known.update(
                {(x, self.examples.inside.get(x)): y for x, y in zip(equation.outvars, made, strict=True)}
            )
        return [known[x, self.examples.inside.get(x)] for x in self.results]

    def equation(self) -> Equation:
        types = [((), np.dtype(np.int32)), *(node_type(x.aval) for x, _ in self.operands)]
        labels = [(), *(_labels(cast(Any, x.aval).ndim, axis) for x, axis in self.operands)]
        module, fingerprint = fallback.exported(self._evaluate, types, labels)
        names = {e.primitive.name for m in self.members for e in (m.equation, *nested(m.equation))}
        code = _ExampleCode(
            fingerprint=fingerprint,
            axes=tuple(axis for _, axis in self.operands),
            results=tuple(node_type(x.aval) for x in self.results),
            open_ended=not names.isdisjoint(fallback.OPEN_ENDED),
            terms=self.terms // self.examples.count,
            touched_bytes=self.inner_bytes // self.examples.count,
            held_bytes=self.example_bytes,
            fixed_bytes=self.weight_bytes + self.total_bytes,
            exported=module,
        )
        return self.members[-1].equation.replace(
            primitive=PRIMITIVE,
            invars=[x for x, _ in self.operands],
            outvars=self.results,
            params={"code": code, "axis": self.examples.inside.get(self.results[0])},
        )


def _labels(ndim: int, axis: int | None) -> fallback.Labels:
    return tuple(0 if i == axis else None for i in range(ndim))


@dataclass(frozen=True)
class _ExampleCode:
    fingerprint: str
    # The axis of examples in each operand, if it has one.
    axes: tuple[int | None, ...]
    results: tuple[tuple[Shape, np.dtype], ...]
    open_ended: bool
    # For one example: its multiplications, the bytes of all its values, and of those held at one time.
    terms: int
    touched_bytes: int
    held_bytes: int
    # Of the weights and the totals.
    fixed_bytes: int
    exported: fallback.Module = field(compare=False, repr=False)


@dataclass(frozen=True)
class _OnExamples(Kernel):
    code: _ExampleCode

    @property
    def minds_padding(self) -> bool:
        return self.code.open_ended

    def _label(self, tile: Tile) -> int:
        return next(
            own[axis] for own, axis in zip(tile.labels, self.code.axes, strict=True) if axis is not None
        )

    def work(self, tile: Tile) -> Work:
        count = tile.sizes[self._label(tile)]
        return Work(
            float_terms=count * self.code.terms,
            device_bytes=count * self.code.touched_bytes + 3 * self.code.fixed_bytes,
            fresh_bytes=self.scratch(tile) * (self.scratch(tile) > _REUSED_BYTES),
        )

    def scratch(self, tile: Tile) -> int:
        return tile.sizes[self._label(tile)] * self.code.held_bytes + self.code.fixed_bytes

    def copies_operands(self, tile: Tile) -> bool:
        return False

    def _results(self, tile: Tile, operands: Sequence[jax.Array]) -> list[jax.Array]:
        label = self._label(tile)
        if self.minds_padding:
            operands = list(map(functools.partial(fallback.with_real_padding, tile), operands, tile.labels))
        return self.code.exported.call(jnp.int32(tile.extents.get(label, tile.sizes[label])), *operands)


@dataclass(frozen=True)
class EachExample(_OnExamples, Map):
    @property
    def name(self) -> str:
        return "each example"

    def __call__(self, tile: Tile, *operands: jax.Array) -> Results:
        return self._results(tile, operands)[0]


@dataclass(frozen=True)
class ExampleTotals(_OnExamples, Fold):
    """The results of a kernel share one shape, so all totals of a type are laid end to end in a vector."""

    @property
    def name(self) -> str:
        return "sum over examples"

    @property
    def dtypes(self) -> list[np.dtype]:
        return list(dict.fromkeys(dtype for _, dtype in self.code.results))

    def init(self, tile: Tile) -> State:
        # Weights' gradients are summed as products are, and single numbers in 64 bits as other sums are.
        return [
            jnp.zeros(shape, np.float64 if not shape and dtype == np.float32 else summing_type(dtype))
            for shape, dtype in self.code.results
        ]

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        return self.combine(state, self._results(tile, operands))

    def combine(self, first: State, second: State) -> State:
        return [a + b.astype(a.dtype) for a, b in zip(first, second, strict=True)]

    def finish(self, tile: Tile, state: State) -> Results:
        typed = [x.ravel().astype(dtype) for x, (_, dtype) in zip(state, self.code.results, strict=True)]
        vectors = (jnp.concatenate([x for x in typed if x.dtype == dtype]) for dtype in self.dtypes)
        return tuple(jnp.pad(x, (0, tile.shape[0] - x.size)) for x in vectors)


def rule(equation: Equation, *operands: Node) -> list[Node]:
    code, axis = equation.params["code"], equation.params["axis"]

    def labelled(name: object, ndim: int, examples: int | None) -> list[Any]:
        return ["example" if i == examples else (name, i) for i in range(ndim)]

    labels = [labelled(i, x.ndim, code.axes[i]) for i, x in enumerate(operands)]
    if axis is not None:
        ((shape, dtype),) = code.results
        made = labelled("made", len(shape), axis)
        sizes = dict(zip(made, shape, strict=True))
        return [graph.apply(EachExample(code), operands, labels, made, dtype, sizes=sizes)]
    kernel, spans = ExampleTotals(code), []
    lengths = dict.fromkeys(kernel.dtypes, 0)
    for shape, dtype in code.results:
        spans.append(range(lengths[dtype], lengths[dtype] + math.prod(shape)))
        lengths[dtype] = spans[-1].stop
    whole = set(itertools.chain(*labels)) - {"example"}
    roles: dict[str, Any] = {"whole": whole, "sizes": {"total": max(lengths.values())}}
    vectors = graph.apply_many(kernel, operands, labels, ["total"], kernel.dtypes, **roles)
    return [
        graph.reshape(graph.sliced(vectors[kernel.dtypes.index(dtype)], [span]), shape)
        for span, (shape, dtype) in zip(spans, code.results, strict=True)
    ]
