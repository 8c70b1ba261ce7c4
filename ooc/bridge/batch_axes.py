"""Find the batch axes of an equation, through its loops and calls, and run it on a part of them.

Each axis of each value starts out alone. A primitive joins the axes to which it gives one label, and joins
those that it needs whole to `_WHOLE`; a loop joins each carry to its next value. The sets that remain apart
from `_WHOLE` are batch axes. That finds the axis of a `vmap` around a loop, and any that the user wrote out.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Literal

from ooc.bridge import expansions
from ooc.bridge.axis_labels import labels_of
from ooc.bridge.equations import Equation, bind, bytes_of, nested, values_of

# The members of the sets, one for each axis of a value.
Axes = tuple[int, ...]
_WHOLE = 0


@dataclass
class _Use:
    """One use of an equation."""

    equation: Equation
    # Of the operands, then of the results.
    axes: list[Axes]
    # By the name of the parameter that holds them; "" for a body that takes the place of the equation.
    bodies: dict[str, list[_Body]] = field(default_factory=dict)


@dataclass
class _Body:
    """One use of a jaxpr. JAX shares jaxprs between places that have different batch axes."""

    closed: Any
    inputs: list[Axes]
    steps: list[_Use]
    outputs: list[Axes]


class BatchAxes:
    """The batch axes of one equation, which are labelled 0, 1, ... With `whole`, it has none."""

    def __init__(self, equation: Equation, whole: bool = False) -> None:
        self._parents, self._values = [_WHOLE], list[tuple[Any, Axes]]()
        self._step = self._visit(equation, [self._new(x.aval, whole) for x in equation.invars])
        for _, axes in self._values:
            # As in `x @ x.T`, where an element needs two places of the one axis.
            counts = collections.Counter(map(self._set_of, axes))
            self._join([_WHOLE, *(found for found, count in counts.items() if count > 1)])
        count = len(equation.invars)
        given, made = (
            dict.fromkeys(self._set_of(axis) for axes in side for axis in axes)
            for side in (self._step.axes[:count], self._step.axes[count:])
        )
        self._labels = {found: i for i, found in enumerate(s for s in given if s in made and s != _WHOLE)}
        # For each operand and then each result, the label of each axis, or None where it is needed whole.
        self.labels = [self._labelled(axes) for axes in self._step.axes]

    def footprint(self) -> dict[tuple[int, ...], int]:
        """The bytes that a call works on: for each set of labels, those for one place along each of them."""
        own, inner = collections.Counter[tuple[int, ...]](), collections.Counter[tuple[int, ...]]()
        outer = {id(axes) for axes in self._step.axes}
        for aval, axes in self._values:
            lengths = dict(zip(self._labelled(axes), getattr(aval, "shape", ()), strict=True))
            labels = tuple(sorted(label for label in lengths if label is not None))
            nbytes = bytes_of(aval) // max(math.prod(lengths[label] for label in labels), 1)
            if id(axes) in outer:
                own[labels] += nbytes
            else:
                inner[labels] = max(inner[labels], 2 * nbytes)
        return dict(own + inner)

    def call(self, operands: Sequence[Any]) -> list[Any]:
        """The equation's results in JAX, for operands whose batch axes have any lengths."""
        sizes = {
            label: length
            for x, labels in zip(operands, self.labels, strict=False)
            for label, length in zip(labels, x.shape, strict=True)
            if label is not None
        }
        return self._run(self._step, operands, sizes)

    def _new(self, aval: Any, whole: bool = False) -> Axes:
        axes = []
        for length in getattr(aval, "shape", ()):
            axes.append(len(self._parents))
            self._parents.append(_WHOLE if whole or length < 2 else axes[-1])
        self._values.append((aval, found := tuple(axes)))
        return found

    def _set_of(self, axis: int) -> int:
        while self._parents[axis] != axis:
            self._parents[axis] = self._parents[self._parents[axis]]
            axis = self._parents[axis]
        return axis

    def _join(self, axes: Iterable[int]) -> None:
        sets = sorted(map(self._set_of, axes))
        for found in sets[1:]:
            self._parents[found] = sets[0]

    def _join_all(self, *values: Axes) -> None:
        """Join the values' first axes, their second ones and so on, as far as all have them."""
        for axes in zip(*values, strict=False):
            self._join(axes)

    def _labelled(self, axes: Axes) -> tuple[int | None, ...]:
        return tuple(self._labels.get(self._set_of(axis)) for axis in axes)

    def _visit(self, equation: Equation, operands: list[Axes]) -> _Use:
        results = [self._new(x.aval) for x in equation.outvars]
        step, name = _Use(equation, [*operands, *results]), equation.primitive.name
        if name in ("cond", "scan", "while"):
            step.bodies = getattr(self, f"_{name}")(equation, operands, results)
        elif (closed := expansions.body(equation)) is not None:
            step.bodies = {"": [self._body(closed, operands, results)]}
        else:
            groups: dict[Hashable, list[int]] = collections.defaultdict(list, {None: [_WHOLE]})
            for aval, axes, labels in zip(values_of(equation), step.axes, labels_of(equation), strict=True):
                for length, axis, label in zip(getattr(aval, "shape", ()), axes, labels, strict=True):
                    if length != 1:
                        groups[label].append(axis)
            for group in groups.values():
                self._join(group)
            for inner in nested(equation):
                for aval in values_of(inner):
                    self._new(aval, whole=True)
        return step

    def _body(self, closed: Any, inputs: list[Axes], results: Sequence[Axes]) -> _Body:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Axes:
            is_constant = isinstance(atom, Literal) or atom not in known
            return self._new(atom.aval, whole=True) if is_constant else known[atom]

        steps = []
        for equation in jaxpr.eqns:
            steps.append(step := self._visit(equation, list(map(read, equation.invars))))
            known.update(zip(equation.outvars, step.axes[len(equation.invars) :], strict=True))
        body = _Body(closed, inputs, steps, list(map(read, jaxpr.outvars)))
        for pair in zip(body.outputs, results, strict=False):
            self._join_all(*pair)
        return body

    def _cond(self, equation: Equation, operands: list[Axes], results: list[Axes]) -> dict[str, list[_Body]]:
        return {"branches": [self._body(b, operands[1:], results) for b in equation.params["branches"]]}

    def _while(self, equation: Equation, operands: list[Axes], results: list[Axes]) -> dict[str, list[_Body]]:
        p, carry = equation.params, operands[len(operands) - len(results) :]
        test = self._body(p["cond_jaxpr"], operands[: p["cond_nconsts"]] + carry, ())
        for before, after in zip(carry, results, strict=True):
            self._join_all(before, after)
            # Under `vmap` the condition has a value for each place along the carries' first axes.
            self._join_all(before, test.outputs[0])
        body = self._body(p["body_jaxpr"], operands[p["cond_nconsts"] :], results)
        return {"cond_jaxpr": [test], "body_jaxpr": [body]}

    def _scan(self, equation: Equation, operands: list[Axes], results: list[Axes]) -> dict[str, list[_Body]]:
        closed = equation.params["jaxpr"]
        fixed = sum(len(axes) == aval.ndim for axes, aval in zip(operands, closed.in_avals, strict=True))
        carried = sum(len(axes) == aval.ndim for axes, aval in zip(results, closed.out_avals, strict=True))
        for pair in zip(operands[fixed - carried : fixed], results, strict=False):
            self._join_all(*pair)
        # Without a carry, as in `lax.map`, the steps too are independent.
        self._join([axes[0] for axes in operands[fixed:] + results[carried:]] + [_WHOLE] * bool(carried))
        inputs = operands[:fixed] + [axes[1:] for axes in operands[fixed:]]
        outputs = results[:carried] + [axes[1:] for axes in results[carried:]]
        return {"jaxpr": [self._body(closed, inputs, outputs)]}

    def _shape(self, aval: Any, axes: Axes, sizes: Mapping[Any, Any]) -> tuple:
        return tuple(sizes.get(label, n) for label, n in zip(self._labelled(axes), aval.shape, strict=True))

    def _run(self, step: _Use, operands: Sequence[Any], sizes: Mapping[Any, Any]) -> list[Any]:
        equation = step.equation
        if not sizes:
            return bind(equation, operands)
        if "" in step.bodies:
            return self._evaluate(step.bodies[""][0], sizes, *operands)
        old = [aval.shape for aval in values_of(equation)]
        new = [self._shape(*pair, sizes) for pair in zip(values_of(equation), step.axes, strict=True)]
        params = equation.params | _resized(equation, old, new)
        for name, bodies in step.bodies.items():
            traced = tuple(self._traced(body, sizes) for body in bodies)
            params[name] = traced if name == "branches" else traced[0]
        return bind(equation, operands, params)

    def _traced(self, body: _Body, sizes: Mapping[Any, Any]) -> Any:
        specs = [
            jax.ShapeDtypeStruct(self._shape(aval, axes, sizes), aval.dtype, weak_type=aval.weak_type)
            for aval, axes in zip(body.closed.in_avals, body.inputs, strict=True)
        ]
        return jax.make_jaxpr(functools.partial(self._evaluate, body, sizes))(*specs)

    def _evaluate(self, body: _Body, sizes: Mapping[Any, Any], *arguments: Any) -> list[Any]:
        jaxpr = getattr(body.closed, "jaxpr", body.closed)
        known = dict(zip(jaxpr.constvars, getattr(body.closed, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else known[atom]

        for step in body.steps:
            results = self._run(step, list(map(read, step.equation.invars)), sizes)
            known.update(zip(step.equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def _resized(equation: Equation, old: Sequence[tuple], new: Sequence[tuple]) -> dict[str, Any]:
    """The parameters that hold lengths, for operands and results whose shapes go from `old` to `new`."""
    name, params = equation.primitive.name, equation.params

    def where_full(parameter: str) -> dict[str, Any]:
        lengths = zip(params[parameter], old[0], new[0], strict=True)
        return {parameter: tuple(after if n == before else n for n, before, after in lengths)}

    def steps() -> dict[str, Any]:
        pairs = zip(new[len(equation.invars) :], params["jaxpr"].out_avals, strict=True)
        return {"length": next((shape[0] for shape, x in pairs if len(shape) > x.ndim), params["length"])}

    changes: dict[str, Callable[[], dict[str, Any]]] = {
        **dict.fromkeys(("broadcast_in_dim", "empty", "iota"), lambda: {"shape": new[-1]}),
        **dict.fromkeys(("dynamic_slice", "gather"), lambda: where_full("slice_sizes")),
        "reshape": lambda: {"new_sizes": new[-1]},
        "scan": steps,
        "slice": lambda: where_full("limit_indices"),
    }
    return changes.get(name, dict)()


def least_bytes(equation: Equation) -> int:
    """The bytes that the equation works on in one kernel, at one place along each of its batch axes."""
    return sum(BatchAxes(equation).footprint().values())
