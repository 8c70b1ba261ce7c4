"""Tiles large enough for the CPU's own ways to sort, search, scan, count and transpose."""

import numpy as np
import pytest

import ooc
from ooc.blocks.dtypes import FLOAT8
from ooc.ops.ordering import numpy_sort
from ooc.scheduler.runtime import compiler


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with ooc.config(device="cpu"):
        yield


def awkward(shape, dtype):
    """Ties everywhere, and in some lanes the ends of the type's range, both zeros and NaN of either sign."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    values = rng.integers(-40, 40, shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.01
    if dtype.kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    else:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    special = np.array(special, dtype)
    values.flat[rng.integers(values.size, size=100)] = rng.choice(special, 100)
    values[: len(special)] = special.reshape(-1, *[1] * (len(shape) - 1))
    return values


def assert_same(ours, theirs, **options):
    for found, expected in zip(ooc.compute(*ours, **options), theirs, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("dtype", "axis"), [("f4", 1), ("f8", 0), ("u8", 1), ("i1", 0), ("?", 1), ("f2", 1)])
def test_sorting_in_numpy(dtype, axis):
    a = awkward((530, 300), dtype)
    x = ooc.asarray(a)
    ours = [ooc.sort(x, axis), ooc.argsort(x, axis)]
    assert "argsort (numpy)" in str(ooc.explain(ours[1]))
    assert_same(ours, [np.sort(a, axis), np.argsort(a, axis, stable=True)])


def test_a_descending_sort_keeps_subnormals_and_puts_nan_last():
    a = awkward((200, 300), "f4") * np.float32(1e-42)
    x = ooc.asarray(a)
    assert_same(
        [ooc.sort(x, descending=True), ooc.argsort(x, descending=True)],
        [-np.sort(-a), np.argsort(-a, stable=True)],
    )


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_sorts_with_its_nan(dtype):
    a = np.array([2, np.nan, -1, 0, 4], np.float32)
    np.testing.assert_array_equal(ooc.sort(ooc.asarray(a.astype(dtype))).compute().astype("f4"), np.sort(a))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("axis", [0, 1])
def test_medians_in_numpy(stored, monkeypatch, axis):
    monkeypatch.setattr(numpy_sort, "_PIECE", 5000)
    a = awkward((700, 300), "f4")
    x = stored(a, (256, 128))
    assert "median (numpy)" in str(ooc.explain(ooc.median(x, axis), memory="8MB"))
    assert_same(
        [ooc.median(x, axis), ooc.nanmedian(x, axis)],
        [np.median(a, axis), np.nanmedian(a, axis)],
        memory="8MB",
    )


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u4", "i8", "u8", "?"])
def test_extremes_of_long_rows(stored, dtype):
    a = awkward((40, 333), dtype)
    x, names = stored(a, (40, 128)), ("max", "min", "argmax", "argmin")
    ours = [getattr(x, name)(1) for name in names]
    assert ooc.explain(*ours, memory="400kB").stages[0].tiling.tile[1] >= 32
    assert_same(ours, [getattr(a, name)(1) for name in names], memory="400kB")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extremes_of_long_rows_without_their_nan(stored):
    a = awkward((12, 5, 333), "f4")
    x = stored(a, (12, 5, 128))
    ours, theirs = (
        [xp.nanmax(v, 2), xp.nanmin(v, (1, 2)), xp.nanargmax(v[4:], 2), xp.nanargmin(v[4:])]
        for xp, v in ((ooc, x), (np, a))
    )
    assert_same(ours, theirs, memory="300kB")


@pytest.mark.parametrize("shape", [(3, 700), (21, 500), (7, 500, 3), (3, 200, 20)])
def test_scans_along_an_inner_axis(stored, shape):
    a = np.random.default_rng(0).integers(-9, 9, shape)
    x = stored(a, (shape[0], 128, *shape[2:]))
    assert_same(
        [x.cumsum(1), x.astype("f4").cumsum(1)], [a.cumsum(1), a.astype("f4").cumsum(1)], memory="300kB"
    )


def test_sums_of_short_rows_round_their_products():
    a = np.random.default_rng(0).standard_normal((5000, 2))
    x = ooc.asarray(a)
    assert_same([(x * x).sum(1), (x * x[:, ::-1] * [1, -1]).sum(1)], [(a * a).sum(1), np.zeros(5000)])


@pytest.mark.parametrize("size", [300_001, 2**20 + 1])
def test_counting_in_blocks(size):
    rng = np.random.default_rng(0)
    a, weights = rng.integers(0, 250, size).astype("u1"), rng.integers(-9, 9, size).astype("f8")
    x, some = ooc.asarray(a, chunks=a.shape), [7, 3, 249, 3]
    assert_same(
        [ooc.bincount(x, weights), ooc.bincount(x)[some], ooc.histogram(x, 7, (10, 200))[0]],
        [np.bincount(a, weights), np.bincount(a)[some], np.histogram(a, 7, (10, 200))[0]],
    )


def test_transposing_beside_elementwise_work():
    a = np.random.default_rng(0).integers(-9, 9, (530, 2, 530), np.int16)
    x = ooc.asarray(a, chunks=a.shape)
    assert_same([x.T - x, (2 * x).T], [a.T - a, (2 * a).T])


def test_a_mask_made_of_two_vectors_transposes_no_tile(monkeypatch):
    orders = []
    monkeypatch.setattr(compiler, "KERNELS", compiler.KernelCache())
    monkeypatch.setattr(
        compiler, "transposed", lambda x, order, _: orders.append(order) or x.transpose(order)
    )
    a = np.arange(35).reshape(5, 7)
    assert_same([ooc.triu(ooc.asarray(a))], [np.triu(a)])
    assert orders and all(order == sorted(order) for order in orders)


@pytest.mark.parametrize("axis", [1, (1, 2)])
@pytest.mark.parametrize("memory", ["1MB", "50MB"])
def test_sums_that_count_their_terms_over_middle_axes(axis, memory):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((3, 83, 3, 130), np.float32)
    chosen, holed = rng.random((83, 1, 130)) < 0.7, np.where(rng.random(values.shape) < 0.2, np.nan, values)
    x, y = ooc.asarray(values), ooc.asarray(holed)
    found = ooc.compute(ooc.nanmean(y, axis), ooc.nanstd(y, axis), x.mean(axis, where=chosen), memory=memory)
    expected = np.nanmean(holed, axis), np.nanstd(holed, axis), values.mean(axis, where=chosen)
    np.testing.assert_allclose(found, expected, atol=1e-5)
