"""The kernel of every product of two arrays."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ooc import graph
from ooc.blocks.dtypes import FLOAT8, checked_dtype
from ooc.graph import Apply, Node
from ooc.kernel import Fold, Tile
from ooc.ops.core import Cast, cast
from ooc.ops.products import routes
from ooc.ops.products.matrices import BYTE_TYPES, Product, total_type
from ooc.work import Work


def contract(
    operands: Sequence[Node],
    labels: Sequence[Sequence[Hashable]],
    result: Sequence[Hashable],
    dtype: DTypeLike | None = None,
) -> Node:
    """The sum, over the labels that `result` lacks, of the product of two operands cast to `dtype`."""
    wanted = checked_dtype(
        np.result_type(*(x.dtype for x in operands)) if dtype is None else dtype, "The product"
    )
    operands = [cast(x, wanted) for x in operands]
    if wanted in FLOAT8:
        return cast(contract(operands, labels, result, np.float32), wanted)
    narrow = [_before_widening(x) for x in operands]
    if all(x.dtype in BYTE_TYPES for x in narrow):
        operands = narrow
    return graph.apply(Contract(wanted), operands, labels, result, wanted)


def _before_widening(x: Node) -> Node:
    """`x` without the casts that changed none of its values, if it was int8 or bool before them."""
    base, moves = graph.unmove(x)
    if not (isinstance(base, Apply) and isinstance(base.kernel, Cast)):
        return x
    narrow = base.operands[0]
    if narrow.dtype not in BYTE_TYPES and narrow.dtype.itemsize < base.dtype.itemsize:
        narrow = _before_widening(narrow)
    if narrow.dtype not in BYTE_TYPES or base.dtype.kind in "buc":
        return x
    return functools.reduce(lambda inner, move: graph.moved(move, inner), moves, narrow)


@dataclass(frozen=True)
class Contract(Fold):
    """Operands have the result's type, or are both int8 or bool. `routes.py` multiplies them."""

    dtype: np.dtype
    # A name, so that the kernel stays plain data. A node of a graph has none yet.
    route: str | None = field(default=None, repr=False)
    any_rank = True
    commutes = True
    any_order = True

    @property
    def name(self) -> str:
        return f"matmul ({self.route})" if self.route else "matmul"

    def routed(self, tile: Tile, features: frozenset[str], may_call_python: bool) -> Contract:
        return Contract(
            self.dtype, routes.choose(Product.of(tile, self.dtype), features, may_call_python).name
        )

    @property
    def _route(self) -> routes.Route:
        assert self.route, "A product's route is chosen when it is planned."
        return routes.named(self.route)

    @property
    def calls_python(self) -> bool:
        return self._route.calls_python

    @property
    def skips_padding(self) -> bool:
        return self._route.skips_padding

    def copies_operands(self, tile: Tile) -> bool:
        return self._route.copies_operands(Product.of(tile, self.dtype))

    def diagonal_share(self, tile: Tile) -> float:
        return self._route.diagonal_share(Product.of(tile, self.dtype))

    def work(self, tile: Tile) -> Work:
        return self._route.work(Product.of(tile, self.dtype))

    def scratch(self, tile: Tile) -> int:
        return self._route.scratch(Product.of(tile, self.dtype))

    def init(self, tile: Tile) -> jax.Array:
        return jnp.zeros(tile.shape, total_type(self.dtype))

    def step(self, tile: Tile, state: jax.Array, *operands: jax.Array) -> jax.Array:
        return self._route.step(Product.of(tile, self.dtype), state, operands)

    def only_step(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        state: Any = None if self._route.starts_itself else self.init(tile)
        return self.step(tile, state, *operands)

    def combine(self, first: jax.Array, second: jax.Array) -> jax.Array:
        return first + second

    def finish(self, tile: Tile, state: jax.Array) -> jax.Array:
        return state.astype(self.dtype)
