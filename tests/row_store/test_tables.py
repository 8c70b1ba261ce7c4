"""ooc.memmap against a NumPy array that gets the same operations."""

import gc
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ooc


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "t.npy", np.arange(40, dtype=np.float32).reshape(10, 4))
    return tmp_path / "t.npy"


def random_key(rng, shape):
    count = shape[0]
    rows = [
        int(rng.integers(-count, count)),
        slice(*rng.integers(-count - 3, count + 3, 2).tolist(), int(rng.choice([1, 1, 3, -2]))),
        rng.integers(-count, count, rng.integers(30)).astype(np.int8),
        rng.integers(count, size=(3, 4)).astype(np.uint64),
        rng.random(count) < 0.3,
        rng.integers(count, size=3).tolist(),
        ...,
    ][rng.integers(7)]
    if len(shape) > 1 and rng.random() < 0.3:
        return [(rows, 1), (rows, slice(None, None, -2)), (rows, None, -1)][rng.integers(3)]
    return rows


@pytest.mark.parametrize("memory", [600, "6kB", "1MB"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((90, 3), "f4"), ((100,), "i2"), ((50, 2, 3), ">i4"), ((60, 2), "c8")]
)
def test_random_operations_match_numpy(tmp_path, memory, shape, dtype):
    rng = np.random.default_rng(0)
    expected = rng.integers(100, size=shape).astype(dtype)
    flushed = expected.copy()
    np.save(path := tmp_path / "t.npy", expected)
    table = ooc.memmap(path, memory=memory)
    for step in range(60):
        key = random_key(rng, shape)
        values = rng.integers(100, size=expected[key].shape[rng.integers(2) :]).astype(table.dtype)
        if rng.random() < 0.5:
            table[key] = expected[key] = values
        else:
            table.add(key, values)
            # NumPy reads out of bounds if left to broadcast these values against a vector.
            np.add.at(expected, key, np.broadcast_to(values, expected[key].shape).copy())
        key = random_key(rng, shape)
        assert_array_equal(np.asarray(table[key]), expected[key].astype(table.dtype), strict=True)
        if step % 20 == 19:
            assert_array_equal(np.load(path), flushed)
            table.flush()
            assert_array_equal(np.load(path), expected, strict=True)
            flushed = expected.copy()
    assert os.listdir(tmp_path) == ["t.npy"]
    assert path.stat().st_size == 128 + expected.nbytes


def test_rows_that_were_read_or_written_are_not_shared(path):
    with ooc.memmap(path) as table:
        table[jnp.array([1, 2])] = jnp.ones((2, 4))
        rows = table[[1, 5]]
        values = np.full(4, 7, np.float32)
        table[[1, 5]] = values
        values[:] = 0
    assert isinstance(rows, jax.Array)
    assert_array_equal(rows, [[1, 1, 1, 1], [20, 21, 22, 23]])
    assert_array_equal(np.load(path)[[1, 5]], np.full((2, 4), 7))


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16, np.float16, bool, np.uint8])
def test_creating_gives_zeros(path, dtype):
    with ooc.memmap(path, mode="w+", shape=(5, 2), dtype=dtype) as table:
        table.add([3, 3], np.ones(2, bool))
        table.add(4, np.ones(2, bool))
    expected = np.array([[0, 0], [0, 0], [0, 0], [2, 2], [1, 1]], dtype or np.float32)
    assert_array_equal(np.asarray(ooc.memmap(path, mode="r")), expected, strict=True)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tables(path, shape):
    with ooc.memmap(path, mode="w+", shape=shape) as table:
        table[:] = 1
        assert table[:].shape == shape
        assert table[[]].shape == (0, shape[1])
    assert np.load(path).shape == shape


@pytest.mark.parametrize(
    "key",
    [
        *(10, -11, [0, 10], 2**70, np.uint64(2**64 - 1)),
        *(1.0, [0.5], "a", None, True, [True], [[1], [1, 2]]),
        *((0, 4), (0, 0, 0), ([0], [1])),
    ],
    ids=repr,
)
def test_bad_indices_change_nothing(path, key):
    before = np.load(path)
    with ooc.memmap(path, memory=200) as table:
        for operation in (lambda: table[key], lambda: table.__setitem__(key, 1), lambda: table.add(key, 1)):
            with pytest.raises(IndexError):
                operation()
    assert_array_equal(np.load(path), before)


def test_bad_values_change_nothing(path):
    with ooc.memmap(path, mode="w+", shape=(4, 2), dtype=np.int8) as table:
        for error, values in [(ValueError, np.ones(3, int)), (OverflowError, 300), (TypeError, "a")]:
            with pytest.raises(error):
                table[:] = values
        with pytest.raises(TypeError, match="astype"):
            table.add(0, 0.5)
        with pytest.raises(TypeError, match="tracing"):
            jax.jit(lambda i: table[i])(0)
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(table)
    assert not np.load(path).any()


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (ValueError, {"mode": "c"}),
        (ValueError, {"mode": "w+"}),
        (ValueError, {"mode": "w+", "shape": (-1, 2)}),
        (ValueError, {"mode": "w+", "shape": 2, "device": "nonsense"}),
        (TypeError, {"mode": "w+", "shape": 2, "dtype": object}),
        (ooc.MemoryBudgetError, {"mode": "w+", "shape": (2, 10**8), "memory": "1MB"}),
        (ValueError, {"shape": (4, 10)}),
        (ValueError, {"dtype": np.int32}),
        (TypeError, {"chunks": 3}),
    ],
)
def test_bad_arguments_keep_the_file(path, error, arguments):
    before = path.read_bytes()
    with pytest.raises(error):
        ooc.memmap(path, **arguments)
    assert path.read_bytes() == before


def test_files_that_cannot_be_tables(path):
    with pytest.raises(ValueError, match="read-only"):
        ooc.memmap(path, mode="r")[0] = 1
    with pytest.raises(FileNotFoundError, match="w\\+"):
        ooc.memmap(path.with_name("absent.npy"))
    with pytest.raises(IsADirectoryError):
        ooc.memmap(path.parent, mode="w+", shape=3)
    os.truncate(path, 200)
    with pytest.raises(ooc.CorruptDataError):
        ooc.memmap(path)
    np.save(path, np.ones((3, 4), np.float32).T)
    with pytest.raises(ValueError, match="Fortran"):
        ooc.memmap(path)


def test_64_bit_rows_are_never_narrowed(path):
    np.save(path, np.array([2**40 + 1]))
    table = ooc.memmap(path)
    with pytest.raises(TypeError, match="x64"):
        table[0]
    with jax.enable_x64(True):
        assert int(table[0]) == 2**40 + 1


def test_an_error_in_the_block_goes_back_to_the_last_flush(path):
    with pytest.raises(KeyError), ooc.memmap(path, memory=300) as table:
        table[0] = -1
        table.flush()
        table[:] = -2
        raise KeyError
    assert np.load(path)[:2, 0].tolist() == table[:2, 0].tolist() == [-1, 4]


def test_dropping_unflushed_rows_warns_and_frees_the_file(path):
    table = ooc.memmap(path)
    table[0] = -1
    with pytest.warns(RuntimeWarning, match="never flushed"):
        del table
    assert os.listdir(path.parent) == ["t.npy"]
    assert np.load(path)[0, 0] == 0


def test_asarray_is_the_table_as_last_flushed(path):
    expected = np.load(path)
    with ooc.memmap(path) as table:
        table[0] = -1
        old = ooc.asarray(table)
        assert_array_equal(old.compute(), expected)
    expected[0] = -1
    assert_array_equal(ooc.asarray(table).compute(), expected)
    with pytest.raises(OSError, match="changed"):
        old.compute()


def test_one_writer_at_a_time(path):
    first, second = ooc.memmap(path), ooc.memmap(path)
    first.add(0, 100)
    for write in (
        lambda: second.add(0, 1),
        lambda: ooc.memmap(path, mode="w+", shape=3),
        lambda: ooc.asarray(np.ones(3)).store(path, overwrite=True),
    ):
        with pytest.raises(BlockingIOError, match="already writing"):
            write()
    assert second[0, 0] == 0
    first.flush()
    with second:
        second.add(0, 1)
    assert first[0, 0] == 101


@pytest.mark.parametrize("in_place", [False, True])
def test_a_replaced_file_is_left_alone(path, in_place):
    table = ooc.memmap(path)
    table[0] = -1
    if not in_place:
        path.unlink()
    np.save(path, np.ones((20, 2), np.float32))
    with pytest.raises(OSError, match="replaced"), table:
        table.flush()
    assert_array_equal(np.load(path), np.ones((20, 2)))


def test_two_links_to_one_file_cannot_be_flushed_together(path):
    os.link(path, link := path.with_name("link.npy"))
    with pytest.raises(ValueError, match="links"), ooc.memmap(path) as first, ooc.memmap(link) as second:
        first[0] = second[1] = -1
        ooc.flush(first, second)
    assert np.load(path).min() == 0


def test_threads_lose_no_addition(path):
    with ooc.memmap(path, mode="w+", shape=(20, 2), memory="1kB") as table, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: table.add(np.arange(20), 1) if i % 8 else table.flush(), range(32)))
    assert_array_equal(np.load(path), np.full((20, 2), 28))


@pytest.mark.parametrize(("count", "width"), [(1, 256), (1, 1), (4, 256)])
def test_memory_stays_within_one_budget_however_much_is_written(tmp_path, count, width):
    budget, rows = 200_000, 20_000 // (1 if width == 1 else 20)
    order = np.random.default_rng(0).permutation(rows)
    with ooc.config(memory=budget):
        tables = [ooc.memmap(tmp_path / f"{i}.npy", mode="w+", shape=(rows, width)) for i in range(count)]
    gc.collect()
    tracemalloc.start()
    try:
        for batch in np.split(order, 20):
            for table in tables:
                table[batch] = batch[:, None]
        tables[0].add(slice(None), 1)
        ooc.flush(*tables)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= budget
    for i in range(count):
        assert_array_equal(np.load(tmp_path / f"{i}.npy")[:, -1], np.arange(rows) + (i == 0))


def test_a_read_beyond_the_budget_is_refused(path):
    table = ooc.memmap(path, mode="w+", shape=(10**6, 100), memory="10MB")
    with pytest.raises(ooc.MemoryBudgetError, match="asarray"):
        table[:]
