"""Turn a jaxpr into ooc's graph, one equation at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ooc import graph
from ooc.bridge import buffers, expansions, fallback, per_example, positions
from ooc.bridge.batch_axes import least_bytes
from ooc.bridge.equations import Equation, Rule, is_key, needed, node_type, user_line, values_of
from ooc.bridge.rules import control, folding, lookups, loops, moves, ordering, pointwise, random, sliding
from ooc.graph import Node
from ooc.jobs.deferred import either
from ooc.ops.core import as_node, cast

RULES: dict[str, Rule] = {
    **pointwise.RULES,
    **moves.RULES,
    **folding.RULES,
    **lookups.RULES,
    **ordering.RULES,
    **random.RULES,
    per_example.PRIMITIVE.name: per_example.rule,
}

# A stage holds a lane several times: read ahead, in the kernel, and waiting to be written.
_LANE_COPIES = 8
# For a primitive that needs more in one piece than the budget holds. Each ends "Pass memory=... or more, or".
_WAYS_ROUND = {
    ("random", "threefry", "rng_"): "draw with a key of JAX's default generator, from jax.random.key(seed)",
    ("cholesky",): "use ooc.linalg.cholesky outside ooc.jit",
    ("eigh",): "find the leading eigenvalues with ooc.linalg.truncated_eigh outside ooc.jit",
    ("geq", "householder", "qr"): "use ooc.linalg.qr outside ooc.jit",
    ("lu",): "use ooc.linalg.solve, inv or slogdet outside ooc.jit, or jax.scipy.sparse.linalg.gmres inside",
    ("svd",): "use ooc.linalg.svd, truncated_svd or lstsq outside ooc.jit",
    ("triangular_solve",): "use ooc.linalg.solve_triangular outside ooc.jit",
    ("fft",): "transform shorter pieces, as jax.scipy.signal.stft does, or filter with jnp.convolve",
    ("conv_",): "split the filter into shorter ones, and add up their results",
    ("reduce_window", "select_and_"): "pool twice with shorter windows, or reduce a reshaped array",
    (
        "bcoo_",
        "bcsr_",
        "coo_",
        "csr_",
    ): "multiply as jax.ops.segment_sum(data[:, None] * x[columns], rows, n)",
    ("shard_map",): "leave out shard_map, and use jax.vmap with the same axis_name in place of pmap",
    ("ooc_record",): "return the value from the function and keep it with ooc.save",
    ("debug_", "io_callback", "pure_callback"): (
        "hand it less, or apply the function outside ooc.jit with ooc.map_tiles"
    ),
    ("",): "apply it to smaller pieces, with jax.vmap or with ooc.map_tiles outside ooc.jit",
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


def _origin(callers: Sequence[Equation]) -> fallback.Origin:
    name = callers[-1].primitive.name
    way_round = next(advice for starts, advice in _WAYS_ROUND.items() if name.startswith(starts))
    return fallback.Origin(user_line(callers), way_round)


class Lowering:
    """Builds graphs from one traced function, and keeps what its calls can share."""

    def __init__(self) -> None:
        # By the identity of equations and constants, which the traced function keeps alive.
        self._kernels: dict[int, fallback.InJax | None] = {}
        self._expansions: dict[int, Any] = {}
        self._procedures: dict[Any, Any] = {}
        self._rewritten: dict[int, tuple[Any, per_example.Rewritten | None]] = {}
        self._constants: dict[int, tuple[Any, Node]] = {}

    @property
    def runs_at_the_call(self) -> bool:
        """Whether it has met an equation that cannot be lazy, such as a callback."""
        return None in self._kernels.values()

    def evaluate(
        self,
        closed: Any,
        arguments: Sequence[Node],
        *,
        wanted: Sequence[int] | None = None,
        callers: tuple[Equation, ...] = (),
    ) -> list[Node]:
        """The results of a jaxpr, open or closed, or those at the positions `wanted`."""
        results = self._by_equation(closed, arguments, wanted, callers)
        # The body of a call has been looked at as a part of its caller.
        if callers and callers[-1].primitive.name in expansions.CALLS:
            return results
        if id(closed) not in self._rewritten:
            self._rewritten[id(closed)] = closed, per_example.rewritten(closed)
        if not (rewritten := self._rewritten[id(closed)][1]):
            return results
        fused = self._by_equation(rewritten.jaxpr, arguments, wanted, callers)
        return [either(rewritten.least_bytes, *pair) for pair in zip(fused, results, strict=True)]

    def _by_equation(
        self,
        closed: Any,
        arguments: Sequence[Node],
        wanted: Sequence[int] | None,
        callers: tuple[Equation, ...],
    ) -> list[Node]:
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

        for equation in needed(jaxpr.eqns, outputs):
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
        try:
            types = [node_type(variable.aval) for variable in equation.outvars]
        except TypeError as error:
            raise TypeError(f"ooc.jit cannot run {name}, at {user_line(callers)}. {error}") from None
        if not equation.effects and all(0 in shape for shape, _ in types):
            return [graph.empty(*each) for each in types]
        positions.refuse_overflow(operands, callers)
        results: Sequence[Node] | None = None
        if name in loops.RULES:
            scope = loops.Scope(
                functools.partial(self.evaluate, callers=callers),
                functools.partial(self._untiled, equation, callers=callers),
                functools.partial(user_line, callers),
                self._procedures,
            )
            results = loops.RULES[name](scope, equation, *operands)
        elif name in control.RULES:
            results = control.RULES[name](
                functools.partial(self.evaluate, callers=callers), equation, *operands
            )
        elif name in sliding.RULES:
            made = sliding.RULES[name](_origin(callers), equation, *operands)
            results = [made] if isinstance(made, Node) else made
        elif name in random.RULES or (name in RULES and not any(map(is_key, avals))):
            tiled = RULES[name](equation, *operands)
            results = [tiled] if isinstance(tiled, Node) else tiled
            if isinstance(tiled, Node) and lookups.is_better_in_jax(equation):
                (in_jax,) = self._untiled(equation, operands, callers)
                results = [either(_LANE_COPIES * least_bytes(equation), in_jax, tiled)]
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
        origin = _origin(callers)
        if id(equation) not in self._kernels:
            self._kernels[id(equation)] = fallback.export(equation)
        if kernel := self._kernels[id(equation)]:
            return fallback.lazily(dataclasses.replace(kernel, origin=origin), equation, operands)
        return fallback.at_once(equation, operands, origin)
