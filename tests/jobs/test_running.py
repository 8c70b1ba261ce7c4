"""Options, devices, persisting, progress, reports and compilations."""

import gc
import logging
import pickle
import threading
import weakref

import jax
import numpy as np
import pytest

import ooc
from ooc import options
from tests.support.measuring import bytes_read, compilations, stored, whole_numbers

X = whole_numbers((50, 40))


@pytest.fixture
def x(tmp_path):
    return stored(tmp_path / "x", X, (8, 8))


@pytest.mark.parametrize(
    ("given", "nbytes"), [("4GB", 4 * 10**9), ("512 MiB", 2**29), ("1.5kb", 1500), (2e6, 2 * 10**6)]
)
def test_memory_is_read_as_people_write_it(given, nbytes):
    assert options.resolve({"memory": given}).memory == nbytes


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"memory": "lots"}, ValueError, "memory='lots' is not an amount"),
        ({"memory": 0}, ValueError, "not a usable amount"),
        ({"memory": True}, TypeError, "not an amount"),
        ({"memroy": "1GB"}, TypeError, "Unknown option 'memroy'"),
        ({"precision": "low"}, ValueError, '"highest" or "fast"'),
        ({"device": "gpu:7"}, ValueError, "no device 'gpu:7'.*'cpu:0'"),
        ({"device": "cpu:99"}, ValueError, "no device 'cpu:99'"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(x, tmp_path, given, error, message):
    with pytest.raises(error, match=message):
        (x + 1).store(tmp_path / "out", **given)
    with pytest.raises(error, match=message):
        x.compute(**given)
    assert [path.name for path in tmp_path.iterdir()] == ["x"]


def test_arguments_beat_config_which_beats_the_environment(x, monkeypatch):
    monkeypatch.setenv("OOC_MEMORY", "3MB")
    assert ooc.explain(x).budget == 3e6
    with ooc.config(memory="2MB"):
        assert (ooc.explain(x).budget, ooc.explain(x, memory="1MB").budget) == (2e6, 1e6)
    monkeypatch.setenv("OOC_MEMORY", "lots")
    with pytest.raises(ValueError, match="environment variable"):
        ooc.explain(x)


def test_every_way_to_name_a_device(x):
    cpu = jax.devices("cpu")[0]
    for device in ("cpu", "cpu:0", str(cpu), cpu):
        assert x.sum().compute(device=device) == X.sum()
    chosen = options.resolve({"device": cpu, "memory": "1GB"})
    assert pickle.loads(pickle.dumps(chosen)) == chosen


def test_64_bit_values_stay_whole_and_jax_is_left_as_it_was():
    assert ooc.asarray([2**40 + 3, 5, -(2**35)]).sum().compute(memory=200) == 1065151889416
    assert not jax.config.jax_enable_x64
    with pytest.raises(TypeError, match=r"astype\(np.float32\)"):
        ooc.asarray(np.ones(3)).to_jax()


def test_to_jax_and_pytrees(x):
    np.testing.assert_array_equal((x + 1).to_jax(memory="20kB"), X + 1)
    (tree,) = ooc.compute({"sum": x.sum(), "note": "kept"})
    assert tree == {"sum": X.sum(), "note": "kept"}


def test_persist_keeps_small_values_in_memory_and_large_ones_until_they_are_dropped(x, tmp_path, monkeypatch):
    gc.collect()
    scratch = tmp_path / "scratch"
    total, shifted = ooc.persist((x.sum(), x + 1), memory="10kB", scratch=scratch)
    with bytes_read(monkeypatch) as sizes:
        assert total.compute() == X.sum()
    assert not sizes
    np.testing.assert_array_equal(shifted.compute(), X + 1)
    assert any(path.is_file() and path.stat().st_size > 100 for path in scratch.rglob("*"))
    del shifted
    gc.collect()
    assert not list(scratch.iterdir())


def test_batches_compute_what_they_share_once(x, monkeypatch):
    with bytes_read(monkeypatch) as sizes:
        batches = list((x - x.max(0)).batches(8, memory="12kB"))
    assert sum(sizes) == 2 * X.nbytes
    assert [len(batch) for batch in batches] == [8] * 6 + [2]
    np.testing.assert_array_equal(np.concatenate(batches), X - X.max(0))


def test_ragged_edges_and_new_scalars_compile_nothing_more(tmp_path, nothing_compiled):
    a = whole_numbers((53, 47))
    x = stored(tmp_path / "a", a, (8, 8))
    with compilations() as first:
        np.testing.assert_array_equal(((x + 2) @ (x.T + 3)).compute(memory="20kB"), (a + 2) @ (a.T + 3))
    with compilations() as second:
        np.testing.assert_array_equal(((x + 4) @ (x.T + 5)).compute(memory="20kB"), (a + 4) @ (a.T + 5))
    assert 0 < len(first) <= 3
    assert not second


def test_large_ragged_tiles_keep_their_padding_out_of_results(tmp_path):
    a = whole_numbers((700, 1100))
    x = stored(tmp_path / "a", a, (256, 256))
    product, total = ooc.compute((x + 1) @ (x + 2).T, (x + 1).sum(), memory="7MB")
    np.testing.assert_array_equal(product, (a + 1) @ (a + 2).T)
    assert total == (a + 1).sum()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ooc")]


def test_the_same_plan_gives_the_same_bits(tmp_path):
    x = stored(tmp_path / "a", np.random.default_rng(0).standard_normal((60, 70), "f4"), (8, 8))
    first, second = ((x @ x[::-1].T).compute(memory="24kB") for _ in range(2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "i1", None])
def test_int8_products_match_numpy_in_every_result_type(dtype):
    g = np.full((2, 140_000), -128, np.int8)
    g[1] = 127
    lazy = ooc.asarray(g)
    np.testing.assert_allclose(
        ooc.matmul(lazy, lazy.T, dtype=dtype).compute(),
        (g.astype("i8") @ g.T).astype(dtype or "i1"),
        rtol=1e-7,
        strict=True,
    )


def test_int8_cast_to_float_reaches_the_product_as_int8():
    g = ooc.asarray(whole_numbers((8, 8), "i1"))
    product = g.astype(np.float32)[:, ::2] @ g.T.astype(np.float32)[::2]
    assert [x.dtype for x in product._node.operands] == [np.int8, np.int8]
    assert product.dtype == np.float32


def test_progress_shows_on_request_and_never_in_a_pipe(x, capsys):
    (x + 1).compute(memory="20kB")
    assert not capsys.readouterr().err
    (x + 1).compute(memory="20kB", progress=True)
    assert "100%" in capsys.readouterr().err


def test_the_log_says_where_the_time_went(x, caplog):
    with caplog.at_level(logging.INFO, "ooc"):
        x.sum().compute()
    assert all(
        word in caplog.text for word in ("waiting on reads", "kernels", "waiting on writes", "compiling")
    )


def test_a_finished_job_keeps_no_operand_alive_until_the_collector_runs():
    values = np.ones((60, 60))
    alive = weakref.ref(values)
    gc.disable()
    try:
        (ooc.asarray(values) @ values[::-1]).sum(0).compute(memory="20kB")
        del values
        assert alive() is None
    finally:
        gc.enable()


def test_jobs_run_while_the_user_has_jit_disabled():
    values = np.arange(600.0).reshape(30, 20)
    with jax.disable_jit():
        total = ooc.asarray(values).sum(0).compute(memory="4kB")
    np.testing.assert_array_equal(total, values.sum(0))


def test_lazy_positions_are_checked_where_every_operand_repeats():
    rows = ooc.ones((5, 3)) * np.arange(3)
    np.testing.assert_array_equal(rows[ooc.asarray([4, -5]) + 0].compute(), [[0, 1, 2]] * 2)
    with pytest.raises(IndexError, match="7"):
        rows[ooc.asarray([1, 7]) + 0].compute()
