"""The kernel of every product of two arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from ooc import graph
from ooc.blocks.dtypes import BFLOAT16, checked_dtype, is_inexact
from ooc.graph import Apply, Node
from ooc.kernel import Fold, Labels, Tile
from ooc.ops.core import Cast, cast
from ooc.ops.products import blas, processor
from ooc.ops.products.bits import count_shared, is_worth_packing

_BYTE_TYPES = (np.dtype(np.int8), np.dtype(bool))
_HALF_TYPES = (np.dtype(np.float16), BFLOAT16)
# Twice as many terms of -128 x -128 would overflow int32.
_SAFE_BYTE_TERMS = 65536
_TINY_SIDE = 8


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
    narrow = [_before_widening(x) for x in operands]
    if all(x.dtype in _BYTE_TYPES for x in narrow):
        operands = narrow
    return graph.apply(Contract(wanted), operands, labels, result, wanted)


def _before_widening(x: Node) -> Node:
    """`x` without the casts that changed none of its values, if it was int8 or bool before them."""
    base, moves = graph.unmove(x)
    if not (isinstance(base, Apply) and isinstance(base.kernel, Cast)):
        return x
    narrow = base.operands[0]
    if narrow.dtype not in _BYTE_TYPES and narrow.dtype.itemsize < base.dtype.itemsize:
        narrow = _before_widening(narrow)
    if narrow.dtype not in _BYTE_TYPES or base.dtype.kind in "buc":
        return x
    return functools.reduce(lambda inner, move: graph.moved(move, inner), moves, narrow)


def _counts_bits(tile: Tile, batch: int, rows: int, columns: int, terms: int) -> bool:
    booleans = tile.dtypes[0] == tile.dtypes[1] == np.dtype(bool)
    slow_bytes = tile.platform == "cpu" and not processor.multiplies_int8()
    return booleans and slow_bytes and batch == 1 and is_worth_packing(rows, columns, terms)


@dataclass(frozen=True)
class _Roles:
    """The labels of a product, as a batch of matrix products sees them."""

    batch: Labels
    rows: Labels
    columns: Labels
    summed: Labels

    @staticmethod
    def of(left: Labels, right: Labels, ndim: int) -> _Roles:
        return _Roles(
            tuple(label for label in left if label in right and label < ndim),
            tuple(label for label in left if label not in right),
            tuple(label for label in right if label not in left),
            tuple(label for label in left if label >= ndim),
        )

    def extents(self, tile: Tile) -> tuple[int, ...]:
        groups = (self.batch, self.rows, self.columns, self.summed)
        return tuple(math.prod(tile.sizes[label] for label in group) for group in groups)


def _extents(tile: Tile) -> tuple[int, ...]:
    """The number of matrices, and their rows, columns and terms."""
    return _Roles.of(tile.labels[0], tile.labels[1], tile.ndim).extents(tile)


def _added_in_blas(tile: Tile, state: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
    """BLAS takes either operand transposed, so matrices stay in the layout that they have.

    It also stops short of the padding along the first label of each role.
    """
    order = (0, 1) if tile.ndim - 1 in tile.labels[1] else (1, 0)
    left, right = (tile.labels[i] for i in order)
    roles = _Roles.of(left, right, tile.ndim)
    batch, rows, columns, summed = roles.batch, roles.rows, roles.columns, roles.summed
    used = [
        tile.extents.get(first, tile.sizes[first]) * math.prod(tile.sizes[label] for label in others)
        for first, *others in (rows, columns, summed)
    ]
    inner = replace(tile, extents={label: n for label, n in tile.extents.items() if label != summed[0]})
    a, b = (inner.mask(operands[i], 0, i) for i in order)
    transposed = left[-1] in rows, right[-1] in summed
    total = blas.add_product(
        tile.align(state, range(tile.ndim), batch + rows + columns),
        tile.align(a, left, batch + (summed + rows if transposed[0] else rows + summed)),
        tile.align(b, right, batch + (columns + summed if transposed[1] else summed + columns)),
        roles.extents(tile),
        jnp.array(used, np.int64),
        transposed,
    )
    return tile.align(total, batch + rows + columns)


@dataclass(frozen=True)
class Contract(Fold):
    """Operands have the result's type, or are both int8 or bool and take the integer kernel."""

    dtype: np.dtype
    any_rank = True
    commutes = True
    any_order = True

    @property
    def name(self) -> str:
        return "matmul"

    @property
    def _total_type(self) -> np.dtype:
        return np.dtype(np.float32) if self.dtype in _HALF_TYPES else self.dtype

    def init(self, tile: Tile) -> jax.Array:
        return jnp.zeros(tile.shape, self._total_type)

    def step(self, tile: Tile, state: jax.Array, *operands: jax.Array) -> jax.Array:
        if self._suits_blas(tile):
            return _added_in_blas(tile, state, [x.astype(state.dtype) for x in operands])
        a, b = (tile.mask(x, 0, i) for i, x in enumerate(operands))
        left, right = tile.labels
        roles = _Roles.of(left, right, tile.ndim)
        _, rows, columns, _ = roles.extents(tile)
        # XLA copies a left operand whose summed axis comes first, so that should be the smaller one.
        if left and right and left[-1] in roles.rows and (right[-1] in roles.summed or columns < rows):
            a, b, left, right = b, a, right, left
            roles = _Roles.of(left, right, tile.ndim)
        batch, rows, columns, terms = roles.extents(tile)
        a = tile.align(a, left, roles.batch + roles.rows + roles.summed).reshape(batch, rows, terms)
        summed_last = bool(right) and right[-1] in roles.summed
        if summed_last:
            b = tile.align(b, right, roles.batch + roles.columns + roles.summed).reshape(
                batch, columns, terms
            )
        else:
            b = tile.align(b, right, roles.batch + roles.summed + roles.columns).reshape(
                batch, terms, columns
            )
        made = roles.batch + roles.rows + roles.columns
        product = self._multiply(tile, a, b, 2 if summed_last else 1)
        return self.combine(state, tile.align(product.reshape([tile.sizes[label] for label in made]), made))

    def _multiply(self, tile: Tile, a: jax.Array, b: jax.Array, summed_axis: int) -> jax.Array:
        def dot(a: jax.Array, b: jax.Array, dtype: Any, precision: str | None = None) -> jax.Array:
            if a.shape[0] == 1:
                axes = (((1,), (summed_axis - 1,)), ((), ()))
                return lax.dot_general(a[0], b[0], axes, precision, dtype)[None]
            return lax.dot_general(a, b, (((2,), (summed_axis,)), ((0,), (0,))), precision, dtype)

        total = self._total_type
        if (
            tile.platform == "cpu"
            and a.shape[0] >= 64
            and a.shape[2]
            and max(_extents(tile)[1:]) <= _TINY_SIDE
        ):
            # XLA's library takes up to a hundred times as long on a stack of such matrices.
            a, b = a.astype(total), jnp.moveaxis(b, summed_axis, 1).astype(total)
            return functools.reduce(
                self.combine, (a[..., k, None] * b[:, None, k] for k in range(a.shape[2]))
            )
        if _counts_bits(tile, a.shape[0], a.shape[1], b.shape[3 - summed_axis], a.shape[2]):
            return count_shared(a[0].T, b[0].T if summed_axis == 2 else b[0]).astype(total)[None]
        if a.dtype in _BYTE_TYPES and b.dtype in _BYTE_TYPES:
            a, b = lax.optimization_barrier((a.astype(np.int8), b.astype(np.int8)))
            terms = a.shape[2]
            wraps_alike = total.kind in "iu" and total.itemsize <= 4
            length = max(terms, 1) if wraps_alike else _SAFE_BYTE_TERMS
            pieces = []
            for start in range(0, max(terms, 1), length):
                stop = min(start + length, terms)
                piece = dot(a[..., start:stop], lax.slice_in_dim(b, start, stop, axis=summed_axis), np.int32)
                pieces.append(piece.astype(total))
            return functools.reduce(self.combine, pieces)
        if self._suits_bfloat16(tile):
            return dot(a.astype(BFLOAT16), b.astype(BFLOAT16), total)
        if tile.platform == "cpu":
            a, b = a.astype(total), b.astype(total)
        return dot(a, b, total, "default" if tile.precision == "fast" else "highest")

    def _suits_bfloat16(self, tile: Tile) -> bool:
        _, rows, columns, _ = _extents(tile)
        allowed = self._total_type == np.float32 and (tile.precision == "fast" or self.dtype == BFLOAT16)
        # Converting is worth it only if each element is then used many times.
        return (
            tile.platform == "cpu"
            and allowed
            and min(rows, columns) >= 128
            and processor.multiplies_bfloat16()
        )

    def _suits_blas(self, tile: Tile) -> bool:
        sides = _extents(tile)[1:]
        # XLA is the faster for small matrices, and for results with short rows.
        large = math.prod(sides) >= 2**24 and min(sides) >= 8 and tile.shape[-1] >= 128
        floats = tile.dtypes[0] not in _BYTE_TYPES and not self._suits_bfloat16(tile)
        # OpenBLAS's threads spin between calls, which would slow XLA's work on any other fold.
        return tile.platform == "cpu" and tile.alone and large and floats and blas.is_usable(self._total_type)

    def skips_padding(self, tile: Tile) -> bool:
        return self._suits_blas(tile)

    def copies_operands(self, tile: Tile) -> bool:
        matrices = len(tile.sizes) == 3 and all(len(labels) == 2 for labels in tile.labels)
        return not (matrices and self.dtype not in _HALF_TYPES and self._suits_blas(tile))

    def combine(self, first: jax.Array, second: jax.Array) -> jax.Array:
        return first + second

    def finish(self, tile: Tile, state: jax.Array) -> jax.Array:
        return state.astype(self.dtype)

    def seconds(self, tile: Tile) -> float:
        batch, rows, columns, terms = _extents(tile)
        if _counts_bits(tile, batch, rows, columns, terms):
            per_second = 5e11
        elif tile.dtypes[0] in _BYTE_TYPES:
            per_second = 4e11 if processor.multiplies_int8() else 1e11
        elif is_inexact(self.dtype):
            per_second = 3.2e11 / self._total_type.itemsize / (2 if self.dtype.kind == "c" else 1)
        else:
            per_second = 5e9
        operands = (rows + columns) * terms * tile.dtypes[0].itemsize
        total = rows * columns * self._total_type.itemsize
        # A tile of totals that outgrows the processor's caches slows the whole product.
        slowdown = 1.15 if total > 2**24 and tile.platform == "cpu" else 1
        if self._suits_bfloat16(tile):
            # The product and the rounded operands are temporaries, and larger ones get fresh pages each time.
            slowdown = 0.75 if total + 2 * (rows + columns) * terms > 24 * 2**20 else 0.55
        return batch * (rows * columns * terms / per_second * slowdown + (operands + 1.5 * total) / 1e10)

    def scratch(self, tile: Tile) -> int:
        operands = sum(math.prod(tile.operand_shape(i)) for i in range(2))
        if _counts_bits(tile, *_extents(tile)):
            return 2 * operands + 4 * math.prod(tile.shape)
        if tile.dtypes[0] in _BYTE_TYPES:
            return operands + (4 * math.prod(tile.shape) if self._total_type.itemsize != 4 else 0)
        return 4 * operands if self.dtype in _HALF_TYPES else 0
