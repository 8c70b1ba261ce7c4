"""Rules for `jax.random` with its default generator, which give JAX's own bits in any tile.

That generator hashes the key with each element's position in C order, so no element depends on another. The
hash is Threefry-2x32-20 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3").
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.bridge.equations import Equation, Rule, is_threefry, result_dtype, result_shape
from ooc.bridge.rules.pointwise import each
from ooc.graph import Node
from ooc.kernel import Elementwise, Map, Tile
from ooc.ops.movement import shapes
from ooc.work import Work

_ROTATIONS = 13, 15, 26, 6, 17, 29, 16, 24
_PARITY = np.uint32(0x1BD11BDA)
_OPERATIONS_PER_HASH = 40


def _halves(position: jax.Array) -> tuple[jax.Array, jax.Array]:
    low = position.astype(np.uint32)
    return (position >> 32).astype(np.uint32) if position.dtype == np.uint64 else jnp.zeros_like(low), low


@dataclass(frozen=True)
class FlatPosition(Elementwise):
    """The position in C order, from the positions along each axis."""

    strides: Shape
    dtype: np.dtype

    @property
    def name(self) -> str:
        return "position"

    def __call__(self, *operands: jax.Array) -> jax.Array:
        steps = np.array(self.strides, self.dtype)
        terms = (x.astype(self.dtype) * step for x, step in zip(operands, steps, strict=True))
        return functools.reduce(jnp.add, terms)


@dataclass(frozen=True)
class RandomBits(Elementwise):
    """Operands are the two words of the key, and the position."""

    dtype: np.dtype

    @property
    def name(self) -> str:
        return "random_bits"

    def work(self, tile: Tile) -> Work:
        return Work(operations=_OPERATIONS_PER_HASH * math.prod(tile.shape))

    def __call__(self, *operands: jax.Array) -> jax.Array:
        # On a CPU, JAX's own hash is a loop over whole tiles, which fuses with nothing.
        *key, position = operands
        key.append(key[0] ^ key[1] ^ _PARITY)
        a, b = (half + word for half, word in zip(_halves(position), key, strict=False))
        for done in range(1, 21):
            turn = _ROTATIONS[(done - 1) % 8]
            a += b
            b = a ^ (b << turn | b >> 32 - turn)
            if done % 4 == 0:
                a, b = a + key[done // 4 % 3], b + (key[(done // 4 + 1) % 3] + done // 4)
        if self.dtype == np.uint64:
            return a.astype(np.uint64) << 32 | b.astype(np.uint64)
        return (a ^ b).astype(self.dtype)


@dataclass(frozen=True)
class NewKeys(Map):
    """What `split` and `fold_in` make of keys and a number for each. The last axis holds a key's words."""

    @property
    def name(self) -> str:
        return "random_keys"

    def work(self, tile: Tile) -> Work:
        return Work(operations=2 * _OPERATIONS_PER_HASH * math.prod(tile.shape))

    def scratch(self, tile: Tile) -> int:
        return 16 * math.prod(tile.shape)

    def __call__(self, tile: Tile, *operands: jax.Array) -> jax.Array:
        keys, numbers = operands
        return jnp.stack(threefry2x32_p.bind(keys[..., 0], keys[..., 1], *_halves(numbers)), -1)


def _positions(shape: Shape) -> Node:
    dtype = np.dtype(np.uint32 if math.prod(shape) <= 2**32 else np.uint64)
    if not (axes := [axis for axis, length in enumerate(shape) if length > 1]):
        return graph.broadcast(graph.constant(0, dtype), shape)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in axes)
    return each(FlatPosition(strides, dtype), [graph.iota(shape, axis) for axis in axes], dtype)


def _goes_by_position(equation: Equation) -> bool:
    with equation.ctx.manager:
        return is_threefry(equation.invars[0].aval) and jax.config.jax_threefry_partitionable


def _bits(equation: Equation, keys: Node) -> Node | None:
    if not _goes_by_position(equation) or len(equation.outvars) > 1:
        return None
    shape, dtype = result_shape(equation), result_dtype(equation)
    words = [graph.view(word, range(word.ndim), shape) for word in shapes.unstack(keys, axis=-1)]
    return each(RandomBits(dtype), [*words, _positions(shape[keys.ndim - 1 :])], dtype)


def _new_keys(keys: Node, numbers: Node, shape: Shape) -> Node:
    axes = range(len(shape) + 1)
    operands = [
        graph.view(keys, [*axes[: keys.ndim - 1], axes[-1]], (*shape, 2)),
        graph.broadcast(numbers, shape),
    ]
    return graph.apply(NewKeys(), operands, [axes, axes[:-1]], axes, np.uint32, whole=axes[-1:])


def _split(equation: Equation, keys: Node) -> Node | None:
    shape = result_shape(equation)
    return _new_keys(keys, _positions(shape[keys.ndim - 1 :]), shape) if _goes_by_position(equation) else None


def _fold_in(equation: Equation, keys: Node, numbers: Node) -> Node | None:
    if not is_threefry(equation.invars[0].aval) or numbers.dtype != np.uint32:
        return None
    return _new_keys(keys, numbers, result_shape(equation))


RULES: dict[str, Rule] = {
    "random_bits": _bits,
    "random_clone": lambda equation, keys: keys,
    "random_fold_in": _fold_in,
    "random_split": _split,
}
