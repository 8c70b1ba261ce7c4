"""See one tile of any product of two arrays as a stack of matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ooc.blocks.dtypes import BFLOAT16
from ooc.kernel import Labels, Tile

BYTE_TYPES = (np.dtype(np.int8), np.dtype(bool))
HALF_TYPES = (np.dtype(np.float16), BFLOAT16)


def total_type(dtype: np.dtype) -> np.dtype:
    """The type in which a product of that type is added up."""
    return np.dtype(np.float32) if dtype in HALF_TYPES else dtype


class Roles(NamedTuple):
    """The labels of a product. For "bik,bkj->bij" they are b, i, j and k, in that order."""

    batch: Labels
    rows: Labels
    columns: Labels
    summed: Labels

    @staticmethod
    def of(left: Labels, right: Labels, ndim: int) -> Roles:
        return Roles(
            tuple(label for label in left if label in right and label < ndim),
            tuple(label for label in left if label not in right),
            tuple(label for label in right if label not in left),
            tuple(label for label in left if label >= ndim),
        )

    def extents(self, tile: Tile) -> tuple[int, ...]:
        return tuple(math.prod(tile.sizes[label] for label in group) for group in self)


class Product(NamedTuple):
    """One tile's work: `batch` matrices of `rows` x `terms`, each times one of `terms` x `columns`."""

    tile: Tile
    # Of the result, and of the running total.
    dtype: np.dtype
    total_type: np.dtype
    batch: int
    rows: int
    columns: int
    terms: int

    @staticmethod
    def of(tile: Tile, dtype: np.dtype) -> Product:
        roles = Roles.of(tile.labels[0], tile.labels[1], tile.ndim)
        return Product(tile, dtype, total_type(dtype), *roles.extents(tile))

    @property
    def on_cpu(self) -> bool:
        return self.tile.platform == "cpu"

    @property
    def of_bytes(self) -> bool:
        """Whether both operands are int8 or bool. Otherwise they have the result's type."""
        return all(dtype in BYTE_TYPES for dtype in self.tile.dtypes)

    @property
    def all_terms(self) -> int:
        return self.batch * self.rows * self.columns * self.terms

    @property
    def operand_elements(self) -> int:
        return self.batch * (self.rows + self.columns) * self.terms

    @property
    def total_elements(self) -> int:
        return self.batch * self.rows * self.columns


# Takes the running total and the two operands, and returns the new total.
Step = Callable[[Product, jax.Array, Sequence[jax.Array]], jax.Array]
# Takes `a` of batch x rows x terms, and `b` with its terms along the given axis (1 or 2) and its columns
# along the other. Returns batch x rows x columns in the total's type.
Multiply = Callable[[Product, jax.Array, jax.Array, int], jax.Array]


def on_stacks(multiply: Multiply) -> Step:
    """The step that masks the padding, lays the operands out for `multiply`, and adds its result."""

    def step(product: Product, total: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
        tile = product.tile
        a, b = (tile.mask(x, 0, i) for i, x in enumerate(operands))
        left, right = tile.labels
        roles = Roles.of(left, right, tile.ndim)
        # XLA copies a left operand whose summed axis comes first, so that should be the smaller one.
        if (left and right and left[-1] in roles.rows) and (
            right[-1] in roles.summed or product.columns < product.rows
        ):
            a, b, left, right = b, a, right, left
            roles = Roles.of(left, right, tile.ndim)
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
        labels = roles.batch + roles.rows + roles.columns
        stack = multiply(product, a, b, 2 if summed_last else 1)
        return total + tile.align(stack.reshape([tile.sizes[label] for label in labels]), labels)

    return step
