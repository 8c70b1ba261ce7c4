"""Run any equation of small values whole, in JAX: lazily where it can be exported, else at once."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from ooc import compat, forks, graph
from ooc.bridge.equations import Equation, bind, bytes_of, nested, node_type, raw_data, values_of, with_keys
from ooc.graph import Node
from ooc.jobs.compute import compute
from ooc.kernel import Map, Results, Tile
from ooc.options import resolve
from ooc.work import Work

# Enough for the callbacks of one training step. Each keeps about a megabyte of compiled code.
_MOST_COMPILED = 16


@dataclass(frozen=True)
class InJax(Map):
    """An exported equation. All its labels are whole."""

    primitive: str
    fingerprint: str
    # Which of the equation's results the node has.
    outputs: tuple[int, ...]
    working_bytes: int
    exported: jax.export.Exported = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.primitive

    def work(self, tile: Tile) -> Work:
        return Work(operations=100 * self.working_bytes)

    def scratch(self, tile: Tile) -> int:
        return self.working_bytes

    def __call__(self, tile: Tile, *operands: jax.Array) -> Results:
        given = iter(operands)
        results = self.exported.call(
            *(next(given) if x.size else jnp.zeros(x.shape, x.dtype) for x in self.exported.in_avals)
        )
        return tuple(results[i] for i in self.outputs)


def _bind(equation: Equation, arrays: Sequence[Any]) -> list[jax.Array]:
    """The equation's results, with raw data in place of keys on both sides."""
    return raw_data(bind(equation, with_keys(arrays, equation.invars)))


def export(equation: Equation) -> InJax | None:
    """A kernel for the equation, or None if it has effects or calls Python."""
    if equation.effects:
        return None
    specs = [jax.ShapeDtypeStruct(*node_type(variable.aval)) for variable in equation.invars]
    platforms = sorted({"cpu", jax.export.default_export_platform()})
    try:
        exported = jax.export.export(jax.jit(lambda *xs: _bind(equation, xs)), platforms=platforms)(*specs)
    except (NotImplementedError, ValueError):
        return None
    with mlir.make_ir_context():
        # Without the source locations, which depend on who called.
        code = exported.mlir_module(serialized=False).operation.get_asm(enable_debug_info=False)
    fingerprint = hashlib.sha256(code.encode()).hexdigest()
    inner = [bytes_of(aval) for e in nested(equation) for aval in values_of(e)]
    working = sum(map(bytes_of, values_of(equation))) + 2 * max(inner, default=0)
    return InJax(equation.primitive.name, fingerprint, (), working, compat.without_derivative(exported))


def lazily(kernel: InJax, operands: Sequence[Node]) -> list[Node]:
    # The results of one `Apply` share a shape, and it needs at least one operand.
    operands = [x for x in operands if x.size] or [graph.constant(False)]
    labels = [[(i, axis) for axis in range(x.ndim)] for i, x in enumerate(operands)]
    avals, nodes = kernel.exported.out_avals, dict[int, Node]()
    for shape in dict.fromkeys(aval.shape for aval in avals):
        outputs = tuple(i for i, aval in enumerate(avals) if aval.shape == shape)
        results = graph.apply_many(
            dataclasses.replace(kernel, outputs=outputs),
            operands,
            labels,
            range(len(shape)),
            [avals[i].dtype for i in outputs],
            sizes=dict(enumerate(shape)),
        )
        nodes.update(zip(outputs, results, strict=True))
    return [nodes[i] for i in range(len(avals))]


def computed(nodes: Sequence[Node]) -> list[np.ndarray]:
    return compute(nodes, resolve({}))


@functools.lru_cache(maxsize=_MOST_COMPILED)
def _compiled(equation: Equation) -> Callable[..., list[jax.Array]]:
    """A function of our own, since JAX would keep thousands of the programs that a bare `bind` compiles."""
    return jax.jit(lambda *arrays: _bind(equation, arrays))


def at_once(equation: Equation, operands: Sequence[Node]) -> list[Node]:
    """Compute the operands and run the equation now, so that its effects happen once and in order."""
    forks.require_own_runtime()
    arrays = jax.device_put(computed(operands))
    # These compile nothing, and a recorder reports a bad entry better outside compiled code.
    in_python = equation.primitive.name in ("debug_callback", "debug_print", "ooc_record")
    results = _bind(equation, arrays) if in_python else _compiled(equation)(*arrays)
    jax.effects_barrier()
    return [graph.constant(np.array(x)) for x in results]
