"""`delete`, `insert` and `take_along_axis` give NumPy's answers, with no index array as long as the data."""

import numpy as np
import pytest

import ooc
from tests.support.measuring import unwritten
from tests.support.numpy_oracle import assert_computes_to, check, outcome, sample

X = np.arange(240).reshape(3, 80)
MANY = np.random.default_rng(0).integers(-80, 80, 50)
OBJS = [5, -80, 80, 81, [7], [], [9, 2, 2, -1], MANY, np.sort(MANY % 80), X[0] % 3 == 0, [[1, 2]]]
OBJS += [slice(None), slice(4, 9), slice(5, 5), slice(3, 70, 2), slice(None, None, -3), slice(1, None, 30)]


def assert_same_outcome(function, *arguments):
    want, got = outcome(getattr(np, function), *arguments), outcome(getattr(ooc, function), *arguments)
    if isinstance(want, type):
        assert got is want, arguments[1:]
    else:
        assert_computes_to(got, want, label=arguments[1:])
        assert_computes_to(got[..., 33:][..., ::-2], want[..., 33:][..., ::-2], label=arguments[1:])


@pytest.mark.parametrize("obj", OBJS, ids=range(len(OBJS)))
def test_every_kind_of_obj(obj):
    count = len(range(80)[obj]) if isinstance(obj, slice) else np.size(obj)
    assert_same_outcome("delete", X, obj, 1)
    assert_same_outcome("delete", X, obj)
    for values in (-1.5, -np.arange(count), [[-1], [-2], [-3]], [-1, -2, -3]):
        assert_same_outcome("insert", X, obj, values, 1)


def test_lazy_operands_and_bad_objs():
    check(lambda xp, x: [xp.delete(x * 2, x[0] > 6, 1), xp.insert(x + 1, x[0, :3], -x[:, 5:8], 1)], X)
    for obj in (True, [True, False], 1.5, [0.5, 1]):
        assert_same_outcome("delete", X, obj, 1)


def test_ten_billion_elements_are_planned_from_the_cuts_alone(tmp_path):
    n = 10**10
    v, cuts = unwritten(tmp_path / "v", (n,), (2**20,)), np.arange(1, 1000) * 10**7
    for y in (ooc.delete(v, 5), ooc.delete(v, cuts), ooc.insert(v, 5, 1), ooc.insert(v, cuts, 0)):
        plan = ooc.explain(y, memory="256MB")
        assert plan.bytes_read < 1.6 * v.nbytes and not plan.spill_bytes
    assert ooc.delete(ooc.arange(n), slice(None, None, 3))[-3:].tolist() == [n - 5, n - 3, n - 2]
    assert ooc.insert(ooc.arange(n), slice(None, None, 2), -1)[-4:].tolist() == [n - 3, -1, n - 2, n - 1]


def test_take_along_axis_in_ragged_tiles():
    x, positions = sample((9, 150), np.float32, special=True), sample((9, 40), np.int8) * 20

    def look_ups(xp, x, positions):
        return [
            xp.take_along_axis(x, positions, 1),
            xp.take_along_axis(x.T, xp.argsort(-x.T, 0, stable=True), 0),
            xp.take_along_axis(x, x.argmax(0, keepdims=True), 0),
            xp.take_along_axis(x[:1, :, None], np.arange(-6, 6).reshape(2, 2, 3), 1),
        ]

    check(look_ups, x, positions, memory=20_000)
    check(lambda xp, x, positions: xp.take_along_axis(x, positions, 1), x, positions, memory=2000)


def test_take_along_axis_checks_its_positions():
    x = ooc.ones((3, 4))
    with pytest.raises(IndexError, match="out of bounds"):
        ooc.take_along_axis(x, np.full((3, 1), -5), 1)
    for positions in (ooc.asarray(np.full((3, 1), 4)), ooc.asarray(X).argsort(1)):
        with pytest.raises(IndexError, match="out of bounds"):
            ooc.take_along_axis(x, positions, 1).compute()


@pytest.mark.parametrize(("axis", "passes"), [(0, 2), (1, 1)])
def test_ordering_the_lanes_of_40_gb_plans_a_pass_or_two(axis, passes, tmp_path):
    x = unwritten(tmp_path / "x", (100_000, 100_000), (256, 256))
    plan = ooc.explain(ooc.take_along_axis(x, ooc.argsort(x, axis=axis), axis), memory="2GB")
    assert plan.bytes_read < 1.1 * passes * x.nbytes and not plan.spill_bytes
