"""Selections by a lazy mask: NumPy's answers and errors, in one pass where no position is needed."""

import copy
import pickle
import shutil

import numpy as np
import pytest

import ooc
from ooc.eager import masked
from tests.support.measuring import bytes_read
from tests.support.numpy_oracle import assert_computes_to, check, sample

X = sample((13, 6), np.float64, special=True)
CUBE = sample((5, 4, 3), np.int8)


@pytest.fixture
def never_located(monkeypatch):
    monkeypatch.setattr(masked, "positions_of", lambda *_: pytest.fail("The mask was located."))


def agrees(source, *arrays, memory=20_000):
    """All results in one job, since compiling takes most of the time."""

    def results(xp, x):
        found = eval(source, {"xp": xp, "np": np, "x": x, "y": x[(x > 0) & (x < 9)]})
        return ooc.persist(list(found)) if xp is ooc else found

    check(results, *arrays, memory=memory)


@pytest.mark.parametrize(
    "source",
    [
        "y.sum(), y.prod(), y.mean(keepdims=True), y.std(ddof=1), np.var(y, 0), y.all(), (y > 9).any()",
        "xp.nansum(x[~(x < 0) & ~xp.isinf(x)]), xp.count_nonzero(y - 1), xp.average(y), y.sum(initial=3)",
        "(-y).max(), y.argmin(), xp.ptp(y), xp.nanmin(x[~(x < 0)]), x[x > np.inf].max(initial=2)",
        "x[x > np.inf].sum(), x[x > np.inf].mean(), x[x > np.inf].var(), x[x > np.inf].all()",
        "(xp.log(y) * y + [2]).sum(), xp.where(y > 1, y, 0).astype(int).sum(), y[y < 1].clip(0.5).sum()",
        "x[x[:, 0] > 0].sum(0), (x[x[:, 1] > 0] - np.arange(6)).max(1).min(), x[x[:, 0] > 0, 1:][:, 2].sum()",
    ],
)
def test_reductions_need_no_positions(source, never_located):
    agrees(source, X)


def test_masks_of_rows_and_of_planes(never_located):
    agrees(
        "x[x[..., 0] > 0].sum((0, 1)), x[x[:, 0, 0] > 0].mean((0, 2), keepdims=True), y.sum(dtype='i1'),"
        "x[x[:, 0, 0] > 0].argmax(0), x[x[..., 0] > 0].argmin(1).sum(), (x * 0 - 127 - 1)[x < 0].argmax()",
        CUBE,
    )


def test_other_uses_get_the_selected_values():
    agrees(
        "y, y[::-2] + y[0], y + np.arange(len(y)), y - y.mean(), y[:, None] * y, xp.where(y > 1)[0],"
        "y.sum(where=y > 1), divmod(y, 0.5)[0], xp.concat([y, y]), x[x[:, 0] > 0].sum(1), y[y > 1]",
        X,
        memory=10**6,
    )


def test_a_sum_is_one_pass_and_a_shape_is_a_count(stored, monkeypatch, never_located):
    x = stored(X, (4, 6))
    with bytes_read(monkeypatch) as sizes:
        y = x[x > 1]
        assert (y.dtype, y.ndim, sum(sizes)) == (X.dtype, 1, 0)
        assert_computes_to(ooc.tanh(y).sum(), np.tanh(X[X > 1]).sum(), 1e-14)
        assert sum(sizes) == X.nbytes
        assert (y.shape, len(y), y.nbytes) == (X[X > 1].shape, (X > 1).sum(), X[X > 1].nbytes)
        assert sum(sizes) == 2 * X.nbytes


def test_two_arrays_under_one_mask_and_assignment(stored, never_located):
    x, z, expected = stored(X, (4, 6)), ooc.arange(X.size).reshape(X.shape), X.copy()
    mask = x < 0
    assert_computes_to((x[mask] > -z[mask]).sum(), (-np.arange(X.size).reshape(X.shape) < X)[X < 0].sum())
    x[mask] += 3
    expected[X < 0] += 3
    assert_computes_to(x, expected)


@pytest.mark.parametrize("size", [10, 2**20 + 1])
def test_a_selection_keeps_the_mask_that_it_was_given(size):
    x, buffer, selections = ooc.arange(size), np.zeros(size, bool), []
    for i in (3, 7):
        buffer[:] = np.arange(size) == i
        selections.append(x[ooc.asarray(buffer)])
    buffer[:] = True
    assert int(selections[0].sum()) == 3 and (selections[1] - selections[0]).tolist() == [4]


def test_a_selection_outlives_its_masks_store_and_can_be_copied(tmp_path):
    y = ooc.asarray(X)[ooc.asarray(X > 1).store(tmp_path / "mask")]
    shutil.rmtree(tmp_path / "mask")
    twins = [copy.copy(y), copy.deepcopy(y), pickle.loads(pickle.dumps(y))]
    y[0] = 0
    for twin in twins:
        assert_computes_to(twin, X[X > 1])
    assert y.tolist() == [0, *X[X > 1][1:]]


def test_few_long_rows_are_read_alone(stored):
    x, labels = stored(np.ones((200, 64)), (10, 64)), ooc.arange(200)
    assert ooc.explain((x[labels < 10] * 2).sum(0)).bytes_read <= x.nbytes / 10


@pytest.mark.parametrize(
    ("error", "source"),
    [
        (ValueError, "x[x > np.inf].max()"),
        (ValueError, "x[x[:, 0] > np.inf].argmin(0)"),
        (ValueError, "x[x > 0] + x[x > 1]"),
        (ValueError, "x[x > 0] + np.ones(6)"),
        (np.exceptions.AxisError, "x[x > 0].sum(1)"),
        (IndexError, "x[x.T > 0]"),
        (IndexError, "x[x > 0][:, 0]"),
        (TypeError, "~x[x > 0]"),
    ],
)
def test_errors_are_numpys_and_come_at_the_call(error, source):
    for x in (X, ooc.asarray(X)):
        with pytest.raises(error):
            eval(source, {"np": np, "x": x})
