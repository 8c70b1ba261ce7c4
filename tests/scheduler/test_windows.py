"""Kernels that ask for a window on an operand's axis."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ooc
from ooc import graph
from ooc.array import lifted
from ooc.kernel import Fold, Map, Window
from tests.support.measuring import stored, whole_numbers

X = whole_numbers((203, 24))
MEMORY = "12kB"


def taps(x, count, window):
    return [x[k : k + (count - 1) * window.step + 1 : window.step] for k in range(window.span)]


@dataclass(frozen=True)
class Pool(Map):
    window: Window

    def __call__(self, tile, x):
        return sum(taps(x, tile.shape[0], self.window))


@dataclass(frozen=True)
class Correlate(Fold):
    """The sum over `i` of `x[i * step + k] * y[i]`, for each `k` of a window."""

    window: Window

    def init(self, tile):
        return jnp.zeros(tile.shape, np.float32)

    def step(self, tile, state, x, y):
        x, y = tile.mask(x, 0), tile.mask(y, 0, 1)
        return state + jnp.stack([(tap * y).sum(0) for tap in taps(x, len(y), self.window)])

    def combine(self, first, second):
        return first + second

    def finish(self, tile, state):
        return state


@lifted
def pool(x, step, span):
    window = Window(step, span)
    return graph.apply(Pool(window), [x], ["pc"], "oc", x.dtype, windows={"p": ("o", window)})


@lifted
def correlate(x, y, step, span):
    window = Window(step, span)
    roles = {"sizes": {"k": span}, "windows": {"p": ("o", window)}}
    return graph.apply(Correlate(window), [x, y], ["pc", "oc"], "kc", x.dtype, **roles)


def pooled(x, step, span):
    return sliding_window_view(x, span, 0)[::step].sum(-1)


@pytest.fixture(scope="module")
def x(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("windows") / "x", X, (16, 8))


@pytest.mark.parametrize(
    ("job", "stages"),
    [
        (lambda x, pool: pool(x, 1, 5), 1),
        (lambda x, pool: pool(x, 5, 2), 1),
        (lambda x, pool: pool(abs(pool(x * x[:1], 1, 3) - 2), 2, 4).max(0), 1),
        (lambda x, pool: pool(x @ x[:24], 2, 3)[7:60, 3:], 1),
        (lambda x, pool: pool(x.cumsum(1), 2, 3), 1),
        (lambda x, pool: pool(x.cumsum(0), 2, 3), 2),
        (lambda x, pool: pool(x, 2, 3)[::-2], 2),
        (lambda x, pool: pool(x[:4], 2, 3), 1),
    ],
)
def test_windows_fuse_with_what_lies_under_them(x, tmp_path, job, stages):
    result = job(x, pool)
    assert len(ooc.explain(result, memory=MEMORY).stages) == stages
    assert np.array_equal(result.store(tmp_path / "out", memory=MEMORY).compute(), job(X, pooled))


def test_a_window_may_follow_a_folded_axis(x):
    result = correlate(x, x[:100], 2, 4)
    assert max(ooc.explain(result, memory=MEMORY).stages[0].counts) > 1
    expected = (sliding_window_view(X, 4, 0)[::2] * X[:100, :, None]).sum(0).T
    assert np.array_equal(result.compute(memory=MEMORY), expected)


def test_windows_must_be_as_many_as_the_positions_that_they_follow(x):
    with pytest.raises(ValueError, match="'p' of correlate cannot follow 'o'"):
        correlate(x, x[:99], 2, 4)
