"""Add up `exp(x - x.max())` along a long axis in the pass that finds the maximum.

That is the heart of `logsumexp`, `log_softmax` and every cross-entropy. As written it takes two passes, and
so makes a language model's logits twice. But for any `c`, the sum of `exp(x - c)` is `exp(m - c)` times that
of `exp(x - m)`, and the latter can follow a running maximum `m`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ooc import graph
from ooc.bridge.rules.pointwise import Primitive, each
from ooc.graph import Apply, Node
from ooc.jobs.deferred import rebuilt
from ooc.kernel import Fold, State, Tile
from ooc.ops.reductions.extremes import Extreme
from ooc.ops.reductions.folds import Sum, elements
from ooc.work import Work

# Both folds of a shorter axis stay in one kernel anyway, as a lane.
_SHORTEST_AXIS = 4096
_MAXIMUM = Extreme(largest=True)


def _shift(maximum: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(maximum), maximum, 0)


@dataclass(frozen=True)
class MaximumAndExponentials(Fold):
    """The maximum, and the sum of the exponentials of the values less that, if it is finite."""

    dtype: np.dtype

    @property
    def name(self) -> str:
        return "logsumexp"

    def work(self, tile: Tile) -> Work:
        return Work(*map(sum, zip(_MAXIMUM.work(tile), Sum(self.dtype).work(tile), strict=True)))

    def scratch(self, tile: Tile) -> int:
        terms = elements(tile) * self.dtype.itemsize
        return terms + max(_MAXIMUM.scratch(tile), Sum(self.dtype).scratch(tile))

    def init(self, tile: Tile) -> State:
        return jnp.full(tile.shape, -np.inf, np.float64), jnp.zeros(tile.shape, np.float64)

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        (x,), adding = operands, Sum(self.dtype)
        maximum = _MAXIMUM.finish(tile, _MAXIMUM.only_step(tile, x))
        terms = jnp.exp(x - tile.align(_shift(maximum), range(tile.ndim), tile.labels[0]))
        total = adding.finish(tile, adding.only_step(tile, terms))
        return self.combine(state, (maximum.astype(np.float64), total.astype(np.float64)))

    def combine(self, first: State, second: State) -> State:
        maximum = jnp.maximum(first[0], second[0])
        a, b = (
            jnp.where(total == 0, 0, total * jnp.exp(_shift(own) - _shift(maximum)))
            for own, total in (first, second)
        )
        return maximum, a + b

    def finish(self, tile: Tile, state: State) -> tuple[jax.Array, ...]:
        return tuple(part.astype(self.dtype) for part in state)


def in_one_pass(results: Sequence[Node]) -> list[Node]:
    """`results` with each such sum rewritten, unless its terms are needed anyway, as a softmax needs them."""
    results = list(results)
    while True:
        nodes = graph.walk(results)
        uses = Counter(x for node in nodes for x in node.operands) + Counter(results)
        searched = {graph.unview(x.operands[0])[0] for x in nodes if _kernel(x) == _MAXIMUM}
        found = ((x, _rewritten(x, uses, searched)) for x in nodes if isinstance(_kernel(x), Sum))
        if not (first := next(((old, new) for old, new in found if new is not None), None)):
            return results
        results = rebuilt(results, dict([first]))


def _kernel(node: Node) -> object:
    return node.kernel if isinstance(node, Apply) else None


def _is(name: str, node: Node) -> bool:
    return isinstance(kernel := _kernel(node), Primitive) and kernel.primitive == name


def _rewritten(total: Node, uses: Counter[Node], searched: set[Node]) -> Node | None:
    assert isinstance(total, Apply)
    operand, dtype = total.operands[0], total.dtype
    terms, axes = graph.unview(operand)
    if (
        not (_is("exp", terms) and _is("sub", terms.operands[0]))
        or (len(total.operands), uses[operand], uses[terms]) != (1, 1, 1)
        or (terms.size, terms.dtype) != (operand.size, dtype)
        or dtype not in (np.float32, np.float64)
        or terms.size < _SHORTEST_AXIS * total.size
    ):
        return None
    assert isinstance(terms, Apply) and isinstance(terms.kernel, Primitive)
    x, offset = terms.operands[0].operands
    labels = [total.labels[0][axis] for axis in axes if axis is not None]
    kept = sorted(label for label in labels if label < total.ndim)
    offset, places = graph.unview(offset)
    if graph.unview(x)[0] not in searched or any(i is not None and labels[i] not in kept for i in places):
        return None
    maximum, shifted = graph.apply_many(MaximumAndExponentials(dtype), [x], [labels], kept, [dtype] * 2)
    offset = graph.view(offset, [None if i is None else kept.index(labels[i]) for i in places], maximum.shape)
    scale = each(terms.kernel, [each(Primitive("sub"), [maximum, offset], dtype)], dtype)
    return graph.view(each(Primitive("mul"), [shifted, scale], dtype), kept, total.shape)
