"""Take out of a scan what would make each of its steps touch a large array.

A loop over a counter often reads `x[i]` and writes `out.at[i].set(y)`. As it stands, every step needs all of
`x` and makes a new `out`. It equals four things that each take one pass: a scan that only finds the
positions, one gather, a scan from those rows of `x` to the `y`s, and one scatter. Where the positions follow
each other, a slice and a concatenation serve for the gather and the scatter. And a scan without a carry,
such as `lax.map`, is a `vmap`, whose steps share each read of what they close over.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun

from ooc.bridge import expansions
from ooc.bridge.equations import Equation, bind, bytes_of, is_key, is_threefry, nested, values_of
from ooc.bridge.loops.counters import ends_of, followed, stretch_of

# A smaller array fits any budget that is meant seriously.
LARGE_BYTES = 2**15
# A step's part of an array is worth taking apart if the array has this many such parts.
LEAST_PARTS = 8
# A block that is cut along several axes is gathered element by element, which beats a job only up to here.
_LARGEST_BLOCK = 2**14
# A scatter looks for each row of each window in every tile of the array. That is less work than a pass over
# the array for each window if a window has at most this many rows for each element in a row.
_MOST_ROWS = 256

_READS = ("dynamic_slice", "gather")
_SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "dynamic_update_slice": lax.scatter,
    "scatter": lax.scatter,
    "scatter-add": lax.scatter_add,
    "scatter-max": lax.scatter_max,
    "scatter-min": lax.scatter_min,
    "scatter-mul": lax.scatter_mul,
    "scatter-sub": lax.scatter_sub,
}

# A jaxpr's variable or literal.
Atom = Any


def rewritten(equation: Equation, constants: int, carried: int, iotas: Collection[int]) -> Any | None:
    """A jaxpr that equals the scan and handles its large constants and carries once, if there is one.

    `iotas` are the positions of the operands that are known to be 0, 1, 2, ...
    """
    if all(bytes_of(x.aval) < LARGE_BYTES for x in equation.invars[: constants + carried]):
        return None
    specs = [
        jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, weak_type=x.aval.weak_type) for x in equation.invars
    ]
    with equation.ctx.manager:
        indexes = any(e.primitive.name in (*_READS, *_SCATTERS) for e in nested(equation))
        if indexes and ((split := _Split(equation, constants, carried, iotas)).reads or split.writes):
            return jax.make_jaxpr(split.run)(*specs)
        if carried or len(specs) == constants or not all(map(_is_alike_under_vmap, nested(equation))):
            return None
        axes = (None,) * constants + (0,) * (len(specs) - constants)
        try:
            return jax.make_jaxpr(jax.vmap(jaxpr_as_fun(equation.params["jaxpr"]), axes))(*specs)
        except NotImplementedError:
            return None


def _is_alike_under_vmap(equation: Equation) -> bool:
    """`vmap` runs branches and steps that were not asked for, and changes the bits of other generators."""
    other_keys = any(is_key(x) and not is_threefry(x) for x in values_of(equation))
    return not other_keys and equation.primitive.name not in ("cond", "while", "rng_bit_generator")


class _CarryWrite(NamedTuple):
    """A change to a part of a carry."""

    equation: Equation
    scatter: Callable[..., jax.Array]
    update: Atom
    positions: list[Atom]

    @staticmethod
    def of(equation: Equation, scatter: Callable[..., jax.Array]) -> _CarryWrite:
        if equation.primitive.name == "dynamic_update_slice":
            _, update, *positions = equation.invars
        else:
            _, *positions, update = equation.invars
        return _CarryWrite(equation, scatter, update, positions)


class _Split:
    """A scan's reads of its constants, and writes to its carries, that can be done for all steps at once."""

    def __init__(self, equation: Equation, constants: int, carried: int, iotas: Collection[int]) -> None:
        self._length, self._reverse = equation.params["length"], equation.params["reverse"]
        body = equation.params["jaxpr"]
        self._closed = inlined(body)
        self._jaxpr = jaxpr = self._closed.jaxpr
        self._constants = {*jaxpr.invars[:constants], *jaxpr.constvars}
        self._next = dict(zip(jaxpr.invars[constants : constants + carried], jaxpr.outvars, strict=False))
        self._rows, self._outputs = jaxpr.invars[constants + carried :], jaxpr.outvars[carried:]
        self._makers = {x: e for e in jaxpr.eqns for x in e.outvars}
        self._uses = collections.Counter(
            _variables([*jaxpr.outvars, *(x for e in jaxpr.eqns for x in e.invars)])
        )
        reads = [e for e in jaxpr.eqns if self._reads_ahead(e)]
        counts = collections.Counter(e.invars[0] for e in reads)
        # Nothing is gained if a step needs the whole array for something else.
        self.reads = [e for e in reads if counts[e.invars[0]] == self._uses[e.invars[0]]]
        counting = {jaxpr.invars[i]: (0, self._length - 1) for i in iotas if i >= constants + carried}
        for x, initial in zip(self._next, equation.invars[constants:], strict=False):
            if (first := ends_of(initial, {})) and (step := self._increment(x)):
                ends = first[0], first[0] + step * (self._length - 1)
                counting[x] = (ends[1], ends[0]) if self._reverse else ends
        self._counters = followed(jaxpr.eqns, counting)
        self.writes = [(x, write) for x in self._next for write in self._writes_to(x)]

    def _increment(self, carry: Atom) -> int | None:
        """The integer that each step adds to the carry, if that is all it does."""
        equation = None if isinstance(self._next[carry], Literal) else self._makers.get(self._next[carry])
        if not equation or equation.primitive.name not in ("add", "sub") or equation.invars[0] is not carry:
            return None
        ends = ends_of(equation.invars[1], {})
        return ends and (ends[0] if equation.primitive.name == "add" else -ends[0])

    def _needed(self, atoms: Iterable[Atom], given: Collection[Atom] = ()) -> set[Atom]:
        """The variables that the atoms depend on, in this step or in earlier ones."""
        found, waiting = set(), _variables(atoms)
        while waiting:
            if (x := waiting.pop()) not in found:
                found.add(x)
                if x in self._next:
                    waiting += _variables([self._next[x]])
                elif x in self._makers and x not in given:
                    waiting += _variables(self._makers[x].invars)
        return found

    def _is_light(self, needed: set[Atom], whole: Atom) -> bool:
        """Whether a scan of its own for these variables costs little beside the array `whole`."""
        makers = [self._makers[x] for x in needed if x in self._makers]
        tables = self._constants.intersection(
            _variables(e.invars[0] for e in makers if e.primitive.name in _READS)
        )
        return all(_is_part(x, whole) for x in needed - tables)

    def _reads_ahead(self, equation: Equation) -> bool:
        if equation.primitive.name not in _READS or not self._constants.intersection(
            _variables(equation.invars[:1])
        ):
            return False
        (table, *positions), (part,) = equation.invars, equation.outvars
        cut = sum(n != length for n, length in zip(part.aval.shape, table.aval.shape, strict=False))
        if equation.primitive.name == "dynamic_slice" and cut > 1 and part.aval.size > _LARGEST_BLOCK:
            return False
        needed = self._needed(positions)
        varies = not needed.isdisjoint([*self._next, *self._rows])
        return varies and part not in needed and _is_part(part, table) and self._is_light(needed, table)

    def _writes_to(self, carry: Atom) -> list[_CarryWrite]:
        """All that happens to a carry which the body does not read: one write, or any number of additions."""
        if self._uses[carry] != 1 or is_key(carry.aval) or not (last := self._only_for(self._next[carry])):
            return []
        if last.primitive.name in _SCATTERS and last.invars[0] is carry:
            is_plain = last.primitive.name != "scatter" or last.params["update_jaxpr"] is None
            writes = [_CarryWrite.of(last, _SCATTERS[last.primitive.name])] * is_plain
        else:
            writes = self._additions_to(carry)
        return writes if all(self._pays(write, carry) for write in writes) else []

    def _pays(self, write: _CarryWrite, carry: Atom) -> bool:
        if not _is_part(write.update, carry):
            return False
        if stretch_of(write.equation, self._counters, self._length):
            return True
        if write.equation.primitive.name == "dynamic_update_slice":
            sides = zip(write.update.aval.shape, carry.aval.shape, strict=True)
            row = math.prod(side for side, length in sides if side == length)
        else:
            picked = write.equation.params["dimension_numbers"].scatter_dims_to_operand_dims
            row = math.prod(length for axis, length in enumerate(carry.aval.shape) if axis not in picked)
        is_one_window = all(x.aval.ndim < 2 for x in write.positions)
        return not is_one_window or write.update.aval.size <= _MOST_ROWS * row**2

    def _additions_to(self, carry: Atom) -> list[_CarryWrite]:
        """The gradient of each read adds an array that is zero elsewhere."""
        writes, terms, has_carry = [], [self._next[carry]], False
        while terms:
            if (x := terms.pop()) is carry or self._is_zero(x):
                has_carry |= x is carry
            elif not (equation := self._only_for(x)) or x.aval.shape != carry.aval.shape:
                return []
            elif (name := equation.primitive.name) in ("add", "add_any"):
                terms += equation.invars
            elif name == "scatter-add" or (
                name == "dynamic_update_slice" and self._is_zero(equation.invars[0])
            ):
                writes.append(_CarryWrite.of(equation, lax.scatter_add))
                terms.append(equation.invars[0])
            else:
                return []
        return writes if has_carry else []

    def _only_for(self, atom: Atom) -> Equation | None:
        """The equation that makes a value which has one use."""
        return None if isinstance(atom, Literal) or self._uses[atom] != 1 else self._makers.get(atom)

    def _is_zero(self, atom: Atom) -> bool:
        while not isinstance(atom, Literal):
            if atom not in self._makers or self._makers[atom].primitive.name != "broadcast_in_dim":
                return False
            atom = self._makers[atom].invars[0]
        return not np.any(atom.val)

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        """The scan's results."""
        known = dict(zip(self._jaxpr.invars, operands, strict=True))
        known.update(zip(self._jaxpr.constvars, self._closed.consts, strict=True))
        stacks = {x: known[x] for x in self._rows}
        # A counter leaves the main scan with the positions, which may then have no carry at all.
        early = [x for e in self.reads for x in e.invars[1:]]
        for carry, write in self.writes:
            early += write.positions if self._is_light(self._needed(write.positions), carry) else []
        last, found = self._scanned(known, stacks, (), early)
        for e in self.reads:
            stacks[e.outvars[0]] = self._read(e, known[e.invars[0]], [found[id(x)] for x in e.invars[1:]])
        late = [
            *self._outputs,
            *(x for _, write in self.writes for x in (write.update, *write.positions)),
        ]
        others = [x for x in self._next if x not in last and x not in dict(self.writes)]
        rest, more = self._scanned(known, stacks, others, [x for x in late if id(x) not in found])
        last, found = rest | last, found | more
        for carry, write in self.writes:
            updates, *positions = (found[id(x)] for x in (write.update, *write.positions))
            last[carry] = self._written(write, last.get(carry, known[carry]), updates, positions)
        return [*(last[x] for x in self._next), *(found[id(x)] for x in self._outputs)]

    def _read(self, equation: Equation, x: jax.Array, positions: list[jax.Array]) -> jax.Array:
        if stretch := stretch_of(equation, self._counters, self._length):
            return stretch.read(x)
        return jax.vmap(lambda *own: bind(equation, [x, *own])[0])(*positions)

    def _written(
        self, write: _CarryWrite, x: jax.Array, updates: jax.Array, positions: list[jax.Array]
    ) -> jax.Array:
        if stretch := stretch_of(write.equation, self._counters, self._length):
            return stretch.written(x, updates, adds=write.scatter is lax.scatter_add)
        if self._reverse:
            updates, positions = updates[::-1], [each[::-1] for each in positions]
        return _scattered(write, x, updates, positions)

    def _scanned(
        self,
        known: Mapping[Atom, Any],
        stacks: Mapping[Atom, Any],
        carries: Sequence[Atom],
        emitted: list[Atom],
    ) -> tuple[dict[Atom, jax.Array], dict[int, jax.Array]]:
        """The last values of `carries` and of any other that is needed, and by identity each atom's steps."""
        needed = self._needed([*carries, *emitted], stacks)
        carries, rows = [x for x in self._next if x in needed], [x for x in stacks if x in needed]
        equations = [e for e in self._jaxpr.eqns if any(x in needed and x not in stacks for x in e.outvars)]

        def step(carry: list[jax.Array], own: list[jax.Array]) -> tuple[list, list]:
            values = {x: known[x] for x in self._constants}
            values.update(zip([*carries, *rows], [*carry, *own], strict=True))
            evaluate(equations, values)
            return [value_of(self._next[x], values) for x in carries], [value_of(x, values) for x in emitted]

        initial, xs = [known[x] for x in carries], [stacks[x] for x in rows]
        last, ys = lax.scan(step, initial, xs, length=self._length, reverse=self._reverse)
        return dict(zip(carries, last, strict=True)), dict(zip(map(id, emitted), ys, strict=True))


def _scattered(write: _CarryWrite, x: jax.Array, updates: jax.Array, positions: list[jax.Array]) -> jax.Array:
    """All steps' writes. Where they meet, ooc's `scatter` lets the last one win, as the loop does."""
    if write.equation.primitive.name == "dynamic_update_slice":
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim + 1)), (), tuple(range(x.ndim)))
        return write.scatter(x, jnp.stack(positions, axis=1), updates, numbers, mode="clip")
    one = write.equation.params["dimension_numbers"]
    numbers = one._replace(
        update_window_dims=tuple(axis + 1 for axis in one.update_window_dims),
        scatter_indices_batching_dims=tuple(axis + 1 for axis in one.scatter_indices_batching_dims),
    )
    return write.scatter(x, positions[0], updates, numbers, mode=write.equation.params["mode"])


def _is_part(part: Atom, whole: Atom) -> bool:
    return max(LEAST_PARTS * bytes_of(part.aval), LARGE_BYTES) <= bytes_of(whole.aval)


def _variables(atoms: Iterable[Atom]) -> list[Atom]:
    return [x for x in atoms if not isinstance(x, Literal)]


def value_of(atom: Atom, values: Mapping[Atom, Any]) -> Any:
    dtype = atom.aval.dtype
    return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]


def evaluate(equations: Iterable[Equation], values: dict[Atom, Any]) -> None:
    """Add their results to `values`. Calls are written out, so that what they read and write shows."""
    for equation in equations:
        operands = [value_of(x, values) for x in equation.invars]
        is_call = equation.primitive.name in expansions.CALLS
        results = _called(expansions.body(equation), *operands) if is_call else bind(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))


def inlined(body: Any) -> Any:
    """An equal jaxpr without calls."""
    return jax.make_jaxpr(functools.partial(_called, body))(*body.in_avals)


def writes_parts(jaxpr: Any) -> bool:
    return any(e.primitive.name in _SCATTERS for outer in jaxpr.eqns for e in (outer, *nested(outer)))


def _called(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True)
    )
    evaluate(jaxpr.eqns, values)
    return [value_of(x, values) for x in jaxpr.outvars]
