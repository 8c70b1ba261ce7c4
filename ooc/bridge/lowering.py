"""Turn a jaxpr into ooc's graph, one equation at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ooc import graph
from ooc.bridge import buffers, equations, expansions, fallback, positions
from ooc.bridge.equations import Equation, Rule, bytes_of, is_key, is_small, node_type, user_line, values_of
from ooc.bridge.rules import control, folding, lookups, moves, pointwise, random
from ooc.graph import Node
from ooc.ops.core import as_node, cast
from ooc.units import format_bytes

RULES: dict[str, Rule] = {**pointwise.RULES, **moves.RULES, **folding.RULES, **lookups.RULES, **random.RULES}

_WAYS_ROUND = {
    ("random", "threefry", "rng_"): "Draw with a key of JAX's default generator, from jax.random.key(seed).",
    ("while", "scan"): (
        "Write the loop in Python around the ooc.jit call, with ooc.persist between steps. "
        f"A scan of at most {control.LONGEST_SCAN} steps works as it is."
    ),
    ("cond",): "Take loops and callbacks out of the branches, or branch in Python around the ooc.jit call.",
    ("cholesky", "custom_linear_solve", "eig", "lu", "qr", "svd", "triangular_solve"): (
        "Use ooc.linalg outside ooc.jit, or ooc.map_tiles for a batch of small matrices."
    ),
    ("ooc_record",): "Return the value from the function and keep it with ooc.save, or record a part of it.",
    ("",): (
        "Apply it outside ooc.jit with ooc.map_tiles, along the axes where it works independently, "
        "or reduce or slice the value first."
    ),
}


def value_node(value: Any, aval: Any, name: str = "a constant") -> Node:
    """A node for a value that JAX sees as `aval`, which later writes to the value do not reach."""
    dtype = node_type(aval)[1]
    if is_key(value):
        value = jax.random.key_data(value)
    if isinstance(value, Node | jax.Array):
        return cast(as_node(value), dtype)
    if not aval.shape:
        return graph.constant(np.array(value, dtype))
    return cast(buffers.as_of_now(as_node(value), name), dtype)


class Lowering:
    """Builds graphs from one traced function, and keeps what its calls can share."""

    def __init__(self) -> None:
        # By the identity of equations and constants, which the traced function keeps alive.
        self._kernels: dict[int, fallback.InJax | None] = {}
        self._expansions: dict[int, Any] = {}
        self._constants: dict[int, tuple[Any, Node]] = {}

    def evaluate(
        self,
        closed: Any,
        arguments: Sequence[Node],
        *,
        wanted: Sequence[int] | None = None,
        callers: tuple[Equation, ...] = (),
    ) -> list[Node]:
        """The results of a jaxpr, open or closed, or those at the positions `wanted`."""
        jaxpr = getattr(closed, "jaxpr", closed)
        outputs = jaxpr.outvars if wanted is None else [jaxpr.outvars[i] for i in wanted]
        constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Node:
            if isinstance(atom, Literal):
                return value_node(atom.val, atom.aval)
            if atom in known:
                return known[atom]
            # By value, since JAX gives one jaxpr different constants in different places.
            if id(value := constants[atom]) not in self._constants:
                self._constants[id(value)] = value, value_node(value, atom.aval, "a closed-over array")
            return self._constants[id(value)][1]

        for equation in _needed(jaxpr.eqns, outputs):
            results = self._results(equation, [read(atom) for atom in equation.invars], (*callers, equation))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in outputs]

    def _results(self, equation: Equation, operands: list[Node], callers: tuple[Equation, ...]) -> list[Node]:
        name, avals = equation.primitive.name, values_of(equation)
        if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
            raise NotImplementedError(
                f"ooc.jit cannot run {name}, at {user_line(callers)}, because it works on references or "
                "tokens. Pass arrays in and return new ones, as with x.at[...].set(...)."
            )
        types = [node_type(variable.aval) for variable in equation.outvars]
        if not equation.effects and all(0 in shape for shape, _ in types):
            return [graph.empty(*each) for each in types]
        positions.refuse_overflow(operands, callers)
        results: Sequence[Node] | None = None
        if name in control.RULES:
            results = control.RULES[name](
                functools.partial(self.evaluate, callers=callers), equation, *operands
            )
        elif name in random.RULES or (name in RULES and not any(map(is_key, avals))):
            tiled = RULES[name](equation, *operands)
            results = [tiled] if isinstance(tiled, Node) else tiled
        if results is None and id(equation) not in self._expansions:
            self._expansions[id(equation)] = expansions.expansion(equation)
        if results is None and self._expansions[id(equation)] is not None:
            results = self.evaluate(self._expansions[id(equation)], operands, callers=callers)
        if results is None:
            results = self._untiled(equation, operands, callers)
        if (found := [(x.shape, x.dtype) for x in results]) != types:
            raise NotImplementedError(
                f"ooc.jit does not know this form of {name}, at {user_line(callers)}: JAX expects {types}, "
                f"and ooc would give {found}. Please report it, with the version of JAX."
            )
        return list(results)

    def _untiled(self, equation: Equation, operands: list[Node], callers: tuple[Equation, ...]) -> list[Node]:
        if not is_small(equation):
            name, largest = equation.primitive.name, max(values_of(equation), key=bytes_of)
            raise NotImplementedError(
                f"ooc.jit cannot run {name}, at {user_line(callers)}, on a value of shape {largest.shape} "
                f"({format_bytes(bytes_of(largest))}): it has no tiled form, and runs whole only under "
                f"{equations.SMALL_BYTES // 2**20} MiB. "
                + next(advice for starts, advice in _WAYS_ROUND.items() if name.startswith(starts))
            )
        if id(equation) not in self._kernels:
            self._kernels[id(equation)] = fallback.export(equation)
        kernel = self._kernels[id(equation)]
        return fallback.lazily(kernel, operands) if kernel else fallback.at_once(equation, operands)


def _needed(all_equations: Sequence[Equation], outputs: Sequence[Any]) -> list[Equation]:
    """The equations that have effects or lead to `outputs`."""
    live, needed = set(map(id, outputs)), []
    for equation in reversed(all_equations):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]
