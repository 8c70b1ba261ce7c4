"""Lazy random arrays. Their values depend on the seed, the shape and the order of calls alone."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ooc.array import Array, unwrapped
from ooc.blocks.boxes import Shape
from ooc.graph import Node
from ooc.ops.core import as_node, as_shape, as_type, broadcast_shapes
from ooc.ops.random import draw

__all__ = ["Generator", "default_rng"]


class Generator:
    """Like `numpy.random.Generator`, with a stream of its own and results that take no storage.

    Args:
        seed: As for `default_rng`.

    Example:
        >>> ooc.random.Generator(0).random((10**6, 10**6)).shape
        (1000000, 1000000)
    """

    def __init__(self, seed: Any = None) -> None:
        if isinstance(seed, np.random.Generator):
            seed = seed.integers(2**32, size=4)
        given = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        self._calls = np.random.SeedSequence(given.generate_state(4))

    def _draw(self, distribution: str, shape: Shape, dtype: np.dtype, *limits: Node) -> Array:
        seed = self._calls.spawn(1)[0].generate_state(2, np.uint64)
        return Array(draw(distribution, seed, shape, dtype, *limits))

    def random(self, size: Any = None, dtype: DTypeLike = np.float64) -> Array:
        """Floats from the uniform distribution on [0, 1).

        Args:
            size: The shape. By default, no axes.
            dtype: float32 or float64.

        Example:
            >>> x = ooc.random.default_rng(0).random(100, np.float32)
            >>> bool(x.min() >= 0), bool(x.max() < 1)
            (True, True)
        """
        return self._draw("random", _shape(size), _float_type(dtype))

    def standard_normal(self, size: Any = None, dtype: DTypeLike = np.float64) -> Array:
        """Floats from the normal distribution with mean 0 and variance 1.

        Args:
            size: The shape. By default, no axes.
            dtype: float32 or float64.

        Example:
            >>> round(float(ooc.random.default_rng(0).standard_normal(10_000).std()), 1)
            1.0
        """
        return self._draw("standard_normal", _shape(size), _float_type(dtype))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Array:
        """Floats from the uniform distribution on [low, high).

        Args:
            low: The lower end: a number or an array, which may be lazy.
            high: The upper end, likewise.
            size: The shape. By default, that of the parameters broadcast together.

        Example:
            >>> ooc.random.default_rng(0).uniform([1, 5], [2, 6]).astype(int).tolist()
            [1, 5]
        """
        if _at_hand(low, high):
            with np.errstate(all="ignore"):
                width = np.subtract(high, low, dtype=np.float64)
            if not np.isfinite(width).all():
                raise OverflowError("high - low range exceeds valid bounds")
            if (width < 0).any():
                raise ValueError("high - low < 0")
        start, stop = _parameter(low), _parameter(high)
        return start + (stop - start) * self.random(_shape(size, start.shape, stop.shape))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Array:
        """Floats from the normal distribution with mean `loc` and standard deviation `scale`.

        Args:
            loc: A number or an array, which may be lazy.
            scale: Likewise, and not negative.
            size: The shape. By default, that of the parameters broadcast together.

        Example:
            >>> round(float(ooc.random.default_rng(0).normal(5, 2, 10_000).mean()))
            5
        """
        if _at_hand(scale) and np.any(np.less(scale, 0)):
            raise ValueError("scale < 0")
        mean, deviation = _parameter(loc), _parameter(scale)
        return mean + deviation * self.standard_normal(_shape(size, mean.shape, deviation.shape))

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Array:
        """Integers from `low` up to `high`, which is left out unless `endpoint`; or from 0 up to `low`.

        Args:
            low: The lowest value: an integer or an array. A lazy one is computed at once.
            high: The upper end, likewise.
            size: The shape. By default, that of the parameters broadcast together.
            dtype: An integer type, or bool.
            endpoint: Whether `high` itself may be drawn.

        Example:
            >>> dice = ooc.random.default_rng(0).integers(1, 6, 1000, endpoint=True)
            >>> int(dice.min()), int(dice.max())
            (1, 6)
        """
        dtype = np.dtype(dtype)
        if dtype.kind not in "biu":
            raise TypeError(f"Unsupported dtype {dtype} for integers")
        # Python's integers, since an excluded end may lie just outside every NumPy type.
        exact: Any = np.frompyfunc(int, 1, 1)
        lowest, end = (exact(np.asarray(x)) for x in ((0, low) if high is None else (low, high)))
        highest = end - (not endpoint)
        shape = _shape(size, np.shape(lowest), np.shape(highest))
        if 0 in shape:
            lowest = highest = 0
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
        if np.any(lowest < least) or np.any(highest > most):
            raise ValueError(f"{'low' if np.any(lowest < least) else 'high'} is out of bounds for {dtype}")
        if np.any(lowest > highest):
            raise ValueError("low > high" if endpoint else "low >= high")
        return self._draw("integers", shape, dtype, *(as_node(np.array(x, dtype)) for x in (lowest, highest)))


def default_rng(seed: Any = None) -> Generator:
    """A `Generator` of lazy random arrays.

    Args:
        seed: An integer, a sequence of them, a `SeedSequence` or a NumPy generator to draw one from.
            None takes fresh entropy, and a `Generator` is returned as it is.

    Example:
        >>> first, again = (ooc.random.default_rng(7).random(5) for _ in range(2))
        >>> ooc.array_equal(first, again)
        True
    """
    return seed if isinstance(seed, Generator) else Generator(seed)


def _at_hand(*parameters: Any) -> bool:
    return not any(isinstance(x, Array) for x in parameters)


def _parameter(value: Any) -> Array:
    return Array(as_type(unwrapped(value), np.float64))


def _shape(size: Any, *parameters: Shape) -> Shape:
    if size is None:
        return broadcast_shapes(*parameters)
    if broadcast_shapes(shape := as_shape(size), *parameters) != shape:
        raise ValueError(f"size={shape} cannot hold parameters of shapes {parameters}.")
    return shape


def _float_type(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"Unsupported dtype {np.dtype(dtype)}. Draw float32 or float64, then use astype.")
    return np.dtype(dtype)
