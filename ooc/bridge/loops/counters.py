"""Find the parts of an array that a scan's counter walks through, one after another."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from ooc.blocks.boxes import Shape
from ooc.bridge.equations import Equation

# An integer that changes by the same amount at each step, as its values at the two ends of the scan.
Ends = tuple[int, int]

_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "mul", "neg", "sub")}
_SAME_VALUE = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze")


def ends_of(atom: Any, known: Mapping[Any, Ends]) -> Ends | None:
    if not isinstance(atom, Literal):
        return known.get(atom)
    kind: Any = atom.aval
    return (int(atom.val),) * 2 if not kind.shape and jnp.issubdtype(kind.dtype, np.integer) else None


def followed(equations: Sequence[Equation], counters: Mapping[Any, Ends]) -> dict[Any, Ends]:
    """The counters, and the variables that they and literals make by arithmetic that keeps steps even."""
    known = {x: ends for x, ends in counters.items() if _holds(x.aval, ends)}
    for equation in equations:
        operands = [ends for x in equation.invars if (ends := ends_of(x, known))]
        if operands and len(operands) == len(equation.invars) and len(equation.outvars) == 1:
            (x,), ends = equation.outvars, _result(equation.primitive.name, operands)
            if ends and _holds(x.aval, ends):
                known[x] = ends
    return known


def _result(name: str, operands: list[Ends]) -> Ends | None:
    firsts, lasts = zip(*operands, strict=True)
    if name in _ARITHMETIC and (name != "mul" or any(first == last for first, last in operands)):
        return _ARITHMETIC[name](*firsts), _ARITHMETIC[name](*lasts)
    # With these two, indexing counts a negative position from the end.
    if name == "lt" and (below := operator.lt(*firsts)) == operator.lt(*lasts):
        return int(below), int(below)
    if name == "select_n" and firsts[0] == lasts[0] and 0 <= firsts[0] < len(operands) - 1:
        return operands[1 + firsts[0]]
    return operands[0] if name in _SAME_VALUE else None


def _holds(aval: Any, ends: Ends) -> bool:
    """Whether one value of this type has room for them."""
    if aval.size != 1 or getattr(aval.dtype, "kind", "V") not in "biu":
        return False
    least, most = (0, 1) if aval.dtype == bool else (np.iinfo(aval.dtype).min, np.iinfo(aval.dtype).max)
    return least <= min(ends) and max(ends) <= most


class Stretch(NamedTuple):
    """Equal parts of an array that lie side by side along one axis, one for each step."""

    axis: int
    start: int
    stop: int
    part: Shape
    backwards: bool

    def _covered(self, x: jax.Array) -> jax.Array:
        return lax.slice_in_dim(x, self.start, self.stop, axis=self.axis)

    def read(self, x: jax.Array) -> jax.Array:
        parts = self._covered(x).reshape(*self.part[: self.axis], -1, *self.part[self.axis :])
        parts = jnp.moveaxis(parts, self.axis, 0)
        return parts[::-1] if self.backwards else parts

    def written(self, x: jax.Array, parts: jax.Array, *, adds: bool) -> jax.Array:
        parts, old = (parts[::-1] if self.backwards else parts).reshape(-1, *self.part), self._covered(x)
        new = jnp.moveaxis(parts, 0, self.axis).reshape(old.shape)
        before = lax.slice_in_dim(x, 0, self.start, axis=self.axis)
        after = lax.slice_in_dim(x, self.stop, None, axis=self.axis)
        return jnp.concatenate([before, old + new if adds else new, after], self.axis)


def window_shape(equation: Equation) -> Shape | None:
    """The part of its first operand that the equation reads or writes, if that is one window."""
    name = equation.primitive.name
    if name in ("dynamic_slice", "dynamic_update_slice"):
        return (equation.outvars[0] if name == "dynamic_slice" else equation.invars[1]).aval.shape
    if not name.startswith("scatter") or equation.invars[1].aval.ndim > 1:
        return None
    whole, _, update = equation.invars
    inserted, sides = equation.params["dimension_numbers"].inserted_window_dims, iter(update.aval.shape)
    return tuple(1 if axis in inserted else next(sides) for axis in range(whole.aval.ndim))


def stretch_of(equation: Equation, known: Mapping[Any, Ends], steps: int) -> Stretch | None:
    """Where the steps of this read or write lie, if they make one stretch."""
    name, (whole, *others) = equation.primitive.name, equation.invars
    if not (part := window_shape(equation)):
        return None
    if name.startswith("dynamic_"):
        starts = dict(enumerate(others[-len(part) :]))
    elif name in ("scatter", "scatter-add") and others[0].aval.shape == (1,):
        starts = {equation.params["dimension_numbers"].scatter_dims_to_operand_dims[0]: others[0]}
    else:
        return None
    cut = [axis for axis, length in enumerate(whole.aval.shape) if part[axis] != length]
    if len(cut) != 1 or (axis := cut[0]) not in starts or not (ends := ends_of(starts[axis], known)):
        return None
    start, stop = min(ends), max(ends) + part[axis]
    if start < 0 or stop > whole.aval.shape[axis] or stop - start != steps * part[axis]:
        return None
    return Stretch(axis, start, stop, part, ends[0] > ends[1])
