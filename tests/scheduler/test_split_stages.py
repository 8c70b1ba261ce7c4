"""Any loop order and any split into parts gives NumPy's answer, however often the job is interrupted."""

import functools
import gc
import os
import weakref
from unittest import mock

import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.workspaces import checkpoints
from ooc.scheduler import execute
from ooc.scheduler.planning import planner
from ooc.scheduler.planning.nest_costs import Nest
from ooc.scheduler.planning.tile_costs import tile_costs
from tests.support.storage_faults import no_waiting_for_disk  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_waiting_for_disk")
# Set it to a range such as "0:50" for a longer search.
SEEDS = range(*map(int, os.environ.get("NEST_SEEDS", "0:1").split(":")))
T = np.random.default_rng(0).integers(-3, 4, (11, 7, 9)).astype("f8")

PROGRAMS = {
    "folded triangles": lambda xp, t: [(t @ t.mT).max(0)],
    "a triangle and its sum": lambda xp, t: [t[0] @ t[0].T, abs(t[0] @ t[0].T - t[1, :, :7]).sum()],
    "scans and folds": lambda xp, t: [xp.cumsum(xp.cumsum(t, 0).max(2), 1), t.sum((0, 1))],
    "stages": lambda xp, t: [t.max(0), (t - t.max(0))[::-1, 0].T @ xp.cumsum(t, 0)[::-1, 1]],
}


def any_tiling(seed, problem):
    """Stands in for the search, and picks one of the nests that it is allowed to."""
    rng, program = np.random.default_rng(seed), problem.program
    loops, twin = program.phases[0].labels, dict([program.domain.tied] if program.domain.tied else [])

    def for_each_label(low, high):
        drawn = rng.integers(low, high, len(program.sizes))
        return np.array([drawn[twin.get(label, label)] for label in range(len(drawn))])

    lengths = enumerate(zip(for_each_label(2, 5).tolist(), program.sizes, strict=True))
    costs = tile_costs(problem, tuple(min(n, size) if x in loops else size for x, (n, size) in lengths))
    panel = np.minimum(for_each_label(1, 3) * costs.least_panel, costs.counts).tolist()
    order = sorted(rng.permutation(sorted(loops)).tolist(), key=lambda x: x not in program.parallel)
    return Nest(problem, costs, tuple(order), tuple(panel), 2).priced(len(order))


def store_with_interruptions(targets, **options):
    """Press Ctrl-C after every checkpoint, and run again. Returns the results and the number of runs."""
    write = checkpoints.write_checkpoint

    def write_and_stop(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "write_checkpoint", write_and_stop):
        for runs in range(1, 30):
            try:
                return list(ooc.store(targets, **options).values()), runs
            except KeyboardInterrupt:
                continue
    raise AssertionError("The reruns make no progress.")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_nest_resumes_to_numpys_answer(name, seed, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(execute, "_CHECKPOINT_SHARE", 0.25)
    monkeypatch.setattr(planner, "choose_tiling", functools.partial(any_tiling, seed))
    monkeypatch.setattr(planner, "LARGEST_CHUNK", 128)
    if seed % 2:
        monkeypatch.setattr(planner, "_MOST_IN_MEMORY_TO_COPY", 0)
    lazy = PROGRAMS[name](ooc, ooc.asarray(T))

    targets = {tmp_path / f"{i}.zarr": x for i, x in enumerate(lazy)}

    store_with_interruptions(targets, memory="1MB")

    assert "afresh" not in caplog.text
    for path, expected in zip(targets, PROGRAMS[name](np, T), strict=True):
        np.testing.assert_array_equal(zarr.open_array(path)[...], expected, strict=True)


def test_a_split_fold_of_symmetric_products_fills_both_triangles(tmp_path, monkeypatch):
    def two_by_two(problem):
        return Nest(problem, tile_costs(problem, (4, 4, 2, 9)), (0, 1, 2, 3), (1, 1, 1, 1), 2).priced(4)

    monkeypatch.setattr(planner, "choose_tiling", two_by_two)
    x = ooc.asarray(T)
    result = (x @ x.mT).max(0)
    (stage,) = ooc.explain(result).stages
    assert stage.program.domain.name == "one triangle"
    assert stage.tiling.parts > 1

    np.testing.assert_array_equal(result.store(tmp_path / "y.npy").compute(), (T @ T.mT).max(0))


@pytest.mark.parametrize("job", [ooc.sum, lambda x: (x @ x.T).max()], ids=["sum", "product"])
def test_a_short_first_axis_does_not_limit_the_points_to_resume_from(job, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(2, 10**9), dtype="f4", chunks=(2, 2**20), compressors=None)
    (stage,) = ooc.explain(job(ooc.open(tmp_path / "x.zarr")), memory="64MB").stages
    assert stage.tiling.tasks >= 8


def test_a_resumed_job_lets_go_of_the_states_that_it_loaded(tmp_path, monkeypatch):
    loaded, kept = [], []
    read, finished = checkpoints.read_arrays, execute._Execution.finished

    def read_and_watch(path):
        arrays = read(path)
        loaded[:] = map(weakref.ref, arrays.values())
        return arrays

    def look_and_finish(*arguments):
        if loaded:
            gc.collect(1)
            kept.append(sum(ref() is not None for ref in loaded))
        finished(*arguments)

    monkeypatch.setattr(execute, "_CHECKPOINT_SHARE", 0.4)
    monkeypatch.setattr(checkpoints, "read_arrays", read_and_watch)
    monkeypatch.setattr(execute._Execution, "finished", look_and_finish)
    values = np.arange(40000.0).reshape(-1, 8)

    (result,), _ = store_with_interruptions({tmp_path / "y.zarr": ooc.asarray(values).sum(0)}, memory="20kB")

    np.testing.assert_array_equal(result.compute(), values.sum(0))
    assert set(kept) == {0}


def test_a_symmetric_product_can_be_stored_in_chunks_of_whole_rows(tmp_path):
    values = np.random.default_rng(0).integers(-3, 4, (150, 6)).astype("f8")
    x = ooc.asarray(values)
    stored = (x @ x.T).store(tmp_path / "y.zarr", chunks=(7, 150), memory="80kB")
    np.testing.assert_array_equal(stored.compute(), values @ values.T)
