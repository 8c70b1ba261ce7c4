"""The part of the inputs that fits stays in memory between jobs, within the budget and never stale."""

import gc
import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import zarr

import ooc
from tests.support.measuring import bytes_read, stored, unwritten, whole_numbers

X = whole_numbers((8192, 1024), "i1")
BUDGET = 6_000_000


@pytest.fixture(scope="module")
def x(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("cache") / "x.zarr", X, (128, 1024))


@pytest.fixture
def reads(monkeypatch):
    """Runs a job, checks its values and its plan, and returns the bytes that it read."""

    def run(lazy, expected, cache, memory=BUDGET):
        plan = ooc.explain(lazy, memory=memory, cache=cache)
        with bytes_read(monkeypatch) as sizes:
            np.testing.assert_array_equal(lazy.compute(memory=memory, cache=cache), expected)
        assert sum(sizes) == pytest.approx(plan.bytes_read, rel=0.1)
        assert cache.nbytes < plan.peak_memory <= memory
        return sum(sizes)

    return run


def test_a_repeated_scan_reads_only_what_does_not_fit(x, reads):
    cache = ooc.Cache()
    first, *later = (reads((x + np.int8(i)).max(0), (X + i).max(0), cache) for i in range(4))
    assert first == X.nbytes and len(set(later)) == 1
    assert 0 < later[0] == pytest.approx(X.nbytes - cache.nbytes, rel=0.01) and later[0] < first


def test_tiles_that_overlap_are_kept_apart_from_those_that_do_not(x, reads):
    cache = ooc.Cache()
    for _ in range(2):
        reads(x.max(0), X.max(0), cache)
        reads((x[1:] - x[:-1]).max(0), (X[1:] - X[:-1]).max(0), cache)


def test_all_that_fits_is_read_once(x, reads):
    cache = ooc.Cache()
    assert [reads(x.max(0), X.max(0), cache, 10**8) for _ in range(2)] == [X.nbytes, 0]
    reads(x.max(0), X.max(0), cache)
    cache.clear()
    assert cache.nbytes == 0 and pickle.loads(pickle.dumps(cache)).nbytes == 0


@pytest.mark.parametrize(
    ("budget", "resident", "ceded"), [(512, 290, 0), (512, 360, 60), (512, 9000, 128), (16, 9000, 0)]
)
def test_a_cache_makes_way_for_a_process_that_has_grown(budget, resident, ceded, tmp_path, monkeypatch):
    def peak(mebibytes):
        monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=mebibytes * 2**20))
        return ooc.explain(total, memory=budget * 2**20, cache=ooc.Cache()).peak_memory / 2**20

    total = unwritten(tmp_path / "x", (2**20, 1024), (256, 1024)).sum(0)
    assert peak(0) - peak(resident) == pytest.approx(ceded, abs=8)


def test_the_cache_and_the_job_together_stay_within_the_budget(x):
    x.max(0).compute(memory=BUDGET)
    tracemalloc.start()
    try:
        cache = ooc.Cache()
        for _ in range(2):
            x.max(0).compute(memory=BUDGET, cache=cache)
        (holding, peak), nbytes = tracemalloc.get_traced_memory(), cache.nbytes
        del cache
        gc.collect(0)
        freed = holding - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert peak <= BUDGET and 0 < nbytes == pytest.approx(freed, rel=0.1)


def test_jobs_that_take_turns_do_not_push_each_other_out(x, reads, tmp_path):
    cache, y = ooc.Cache(), stored(tmp_path / "y.zarr", X[::-1], (128, 1024))
    turns = [reads(x.max(0), X.max(0), cache) + reads(y.max(0), X.max(0), cache) for _ in range(3)]
    assert turns[1] == turns[2] == pytest.approx(2 * X.nbytes - cache.nbytes, rel=0.01) and cache.nbytes


def test_what_was_read_once_makes_way_for_what_is_repeated(x, reads, tmp_path):
    cache, once = ooc.Cache(), stored(tmp_path / "once.zarr", X[::-1], (128, 1024))
    reads(once.max(0), X.max(0), cache)
    assert [reads(x.max(0), X.max(0), cache) < X.nbytes for _ in range(3)] == [False, False, True]


def test_a_chunk_that_was_written_in_place_is_read_again(reads, tmp_path):
    values, cache = X[:64].copy(), ooc.Cache()
    small = stored(tmp_path / "x.zarr", values, (16, 1024))
    assert [reads(small.max(0), values.max(0), cache) for _ in range(2)] == [values.nbytes, 0]
    values[3] = zarr.open_array(tmp_path / "x.zarr")[3] = 99
    assert [reads(small.max(0), values.max(0), cache) for _ in range(2)] == [values.nbytes, 0]


def test_a_replaced_file_is_stale_and_its_tiles_are_dropped(reads, tmp_path):
    cache, path = ooc.Cache(), tmp_path / "x.npy"
    np.save(path, X[:64])
    reads((old := ooc.open(path)).max(0), X[:64].max(0), cache)
    nbytes = cache.nbytes
    np.save(tmp_path / "new.npy", X[:64] + 1)
    (tmp_path / "new.npy").replace(path)
    with pytest.raises(OSError, match="stale"):
        old.max(0).compute(cache=cache)
    reads(ooc.open(path).max(0), X[:64].max(0) + 1, cache)
    assert cache.nbytes == nbytes


def test_positions_that_were_changed_in_place_select_other_rows(x):
    cache, rows = ooc.Cache(), np.arange(32)
    positions = ooc.asarray(rows)
    for _ in range(3):
        np.testing.assert_array_equal(x[positions].max(1).compute(cache=cache), X[rows].max(1))
        np.testing.assert_array_equal((x[positions] + x[positions]).compute(cache=cache), 2 * X[rows])
        rows += 5


def test_a_stored_product_whose_ragged_tiles_go_to_a_device(tmp_path, monkeypatch):
    values, cache, read = whole_numbers((150, 70)), ooc.Cache(), []
    a = stored(tmp_path / "a.zarr", values, (32, 32), "auto")
    for _ in range(3):
        with bytes_read(monkeypatch) as sizes:
            found = ((a - a.max(0)) @ a[::-1].T).store(
                tmp_path / "out.zarr", overwrite=True, memory="200kB", cache=cache, device_memory="40kB"
            )
        np.testing.assert_array_equal(found, (values - values.max(0)) @ values[::-1].T)
        read.append(sum(sizes))
    assert read[0] > read[1] == read[2]


def test_overlapping_tiles_are_held_like_others(reads, tmp_path):
    values, cache = whole_numbers((600, 512)), ooc.Cache()
    a = stored(tmp_path / "a.zarr", values, (50, 512))
    expected = (values[2:] - values[:-2]).max(0)
    first, second = (reads((a[2:] - a[:-2]).max(0), expected, cache, 2 * 10**6) for _ in range(2))
    assert second < values.nbytes < first


def test_a_failed_job_adds_nothing(tmp_path):
    cache, small = ooc.Cache(), ooc.asarray(X[:64]).store(tmp_path / "x.zarr", chunks=(16, 1024))
    (tmp_path / "x.zarr/c/3/0").write_bytes(b"short")
    for _ in range(2):
        with pytest.raises(ooc.CorruptDataError):
            small.max(0).compute(memory="100kB", cache=cache)
    assert cache.nbytes == 0


@pytest.mark.parametrize("wrong", [True, "1GB"])
def test_only_a_cache_is_taken_for_one(wrong):
    with pytest.raises(TypeError, match=r"ooc\.Cache\(\)"):
        ooc.ones(3).compute(cache=wrong)
