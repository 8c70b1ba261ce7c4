"""Refuse a loop whose result cannot fit on disk, although only the data decides its size.

If the worst case fits, nothing is read. Otherwise elements are drawn at random from the whole array: its
first pieces would mislead, as those of `arange(n) < 1000` do. The loop is refused only if the sample proves
that the result is too large, with a chance of about one in a billion of being wrong. What the sample leaves
open is allowed to run. The draws are seeded, so the same input gets the same verdict.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ooc import graph
from ooc.blocks.io.strided import slab_shape
from ooc.errors import MemoryBudgetError
from ooc.graph import Node
from ooc.jobs.runner import Runner

_CHANCE = 1e-9
# The sample starts this small, and grows only while the result looks too large and is not yet proved to be.
_FIRST_SAMPLE = 2**10
# A mask's sample can prove a share of one in 10,000 or so. Values that never repeat can be proved to number
# 10**11: the first repeat comes at about the square root of their number. A large budget allows more.
_LARGEST_MASK_SAMPLE, _LARGEST_VALUE_SAMPLE = 2**18, 2**21
# A draw takes this much on the host and in its job, as a position, its value and the reader's indices.
_BYTES_PER_DRAW = 128


class _Estimate(NamedTuple):
    """How many elements the result has: for certain at least, and probably at most."""

    least: float
    probably_under: float


def with_room_for_positions(runner: Runner, mask: Node, slab_length: int) -> Node:
    """`mask`, for a loop over slabs of that length, unless its true elements' positions cannot be kept."""

    def estimate(sample: np.ndarray) -> _Estimate:
        # Not at the top, since it is slow to import and seldom needed.
        from scipy.special import betaincinv

        # Clopper and Pearson's lower bound of a proportion.
        hits = np.count_nonzero(sample)
        share = float(betaincinv(hits, sample.size - hits + 1, _CHANCE)) if hits else 0
        return _Estimate(share * mask.size, (hits + 2 * math.sqrt(hits) + 1) / sample.size * mask.size)

    if runner.has_disk(8 * mask.size):
        return mask
    mask = runner.for_slabs(mask, slab_shape(mask.shape, slab_length))
    _judge(runner, mask, estimate, _LARGEST_MASK_SAMPLE, 8, "positions")
    return mask


def with_room_for_distinct(runner: Runner, x: Node, slab_length: int, bytes_each: int) -> Node:
    """`x`, for a loop over slabs of that length, unless its distinct values cannot be kept."""
    most = min(x.size, 2 if x.dtype == bool else 256**x.dtype.itemsize)

    def estimate(sample: np.ndarray) -> _Estimate:
        # Chao's bound: whatever their frequencies, there are at least once**2 / (2 * twice) values, where
        # `once` and `twice` count those that the sample holds that often. Here each count is moved by
        # several of its standard deviations, which are about its square root.
        once, twice = _seen_once_and_twice(sample)
        least = max(once - 7 * math.sqrt(once), 0) ** 2 / (2 * (math.sqrt(twice) + 5) ** 2)
        # A few repeats may be chance. Until there are more, every value seen once is taken to be unique.
        repeats = twice - 2 * math.sqrt(twice)
        probably_under = once**2 / (2 * repeats) if repeats > 0 else once / sample.size * x.size
        return _Estimate(min(least, most), min(probably_under, most))

    if runner.has_disk(most * bytes_each):
        return x
    x = runner.for_slabs(x, slab_shape(x.shape, slab_length))
    largest = max(_LARGEST_VALUE_SAMPLE, runner.budget // _BYTES_PER_DRAW)
    _judge(runner, x, estimate, largest, bytes_each, "distinct values")
    return x


def _seen_once_and_twice(sample: np.ndarray) -> tuple[int, int]:
    """How many values other than NaN occur once, and how many twice. Sorts `sample` in place."""
    sample.sort()
    # Whether each element is the first of its value. The end counts as one, and nothing comes after it.
    first = np.concatenate([[True], sample[1:] != sample[:-1], [True, False]])
    starts = first[:-2] & (sample == sample)
    once, twice = starts & first[1:-1], starts & ~first[1:-1] & first[2:]
    return int(np.count_nonzero(once)), int(np.count_nonzero(twice))


def _judge(
    runner: Runner,
    x: Node,
    estimate: Callable[[np.ndarray], _Estimate],
    largest_sample: int,
    bytes_each: int,
    what: str,
) -> None:
    flat, random, sample = graph.reshape(x, [x.size]), np.random.default_rng(0), np.empty(0, x.dtype)
    at_once = max(runner.budget // 2 // _BYTES_PER_DRAW, 1)
    # A budget that is too small for the sample may still do for the loop.
    with suppress(MemoryBudgetError), runner.holding(runner.budget // 2):
        while sample.size < largest_sample:
            drawn, sample = sample.size, np.resize(sample, max(2 * sample.size, _FIRST_SAMPLE))
            for part in np.split(sample[drawn:], range(at_once, sample.size - drawn, at_once)):
                positions = np.sort(random.integers(x.size, size=part.size))
                draw = graph.gather(flat, graph.constant(positions), 0)
                if runner.plan([draw]).bytes_written > runner.budget:
                    # These elements cannot be had without computing much of `x`, which is the work in doubt.
                    return
                (part[...],) = runner.compute_nodes([draw], progress=False)
            least, probably_under = estimate(sample)
            runner.require_disk(
                int(least) * bytes_each, f"its {what}, of which a sample shows {least:.2g} or more"
            )
            if runner.has_disk(int(probably_under) * bytes_each):
                return
