"""A rerun skips finished work, and only when that is safe."""

import os
import shutil

import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.dtypes import SUPPORTED
from ooc.blocks.workspaces import checkpoints
from ooc.ops.products.contract import Contract
from ooc.scheduler import rates
from ooc.scheduler.fusion import cuts, draft, pushdown
from ooc.scheduler.planning import decisions, planner
from ooc.scheduler.runtime import compiler, platforms
from tests.support.interrupting import MEMORY, Metered, X, ctrl_c_at_checkpoint, double, interrupt, run
from tests.support.storage_faults import no_waiting_for_disk  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_waiting_for_disk")


@pytest.mark.parametrize(
    ("expression", "name"),
    [(double, "y.zarr"), (double, "y.npy"), (lambda x: x.std(), "y.zarr"), (lambda x: x.T @ x, "y.zarr")],
    ids=["chunks", "npy", "long reduction", "product"],
)
def test_a_rerun_does_the_rest_and_gives_the_same_bits(expression, name, tmp_path):
    values = np.tile(X, (12, 1))
    # An accelerator would hold all of the input, and reads would then not measure the work.
    with ooc.config(device="cpu"):
        whole, work = run(expression, tmp_path / f"whole-{name}", values)
        interrupt(expression, tmp_path / name, values=values, limit=0.8 * work)
        resumed, rest = run(expression, tmp_path / name, values.copy())

    assert rest < 0.35 * work
    assert resumed.tobytes() == whole.tobytes()
    np.testing.assert_allclose(resumed, expression(values), rtol=1e-4, atol=1e-3)
    assert sorted(os.listdir(tmp_path)) == [f"whole-{name}", name]


@pytest.mark.parametrize("fate", ["kept", "damaged", "removed", "elsewhere"])
def test_spilled_stages(fate, tmp_path, caplog):
    def expression(x):
        return ooc.cumsum(x, 0)[::-1] * 2

    scratch, path = tmp_path / "scratch", tmp_path / "y.zarr"
    with ctrl_c_at_checkpoint(lambda facts: facts["spills"] and facts["stage"] > 0):
        run(expression, path, scratch=scratch)
    if fate == "damaged":
        next(scratch.glob("*/*/data/c/0/0")).write_bytes(b"")
    elif fate == "removed":
        assert ooc.clean(scratch) > X.nbytes

    result, read = run(expression, path, scratch=tmp_path if fate == "elsewhere" else scratch)

    np.testing.assert_allclose(result, np.cumsum(X, 0)[::-1] * 2, atol=1e-3)
    assert (read, "spill" in caplog.text) == ((0, False) if fate == "kept" else (X.size, True))
    assert os.listdir(scratch) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"expression": lambda x: x + x}, "expression has changed"),
        ({"expression": lambda x: x * 3}, "a scalar"),
        ({"values": np.where(X[0, 0] == X, 5, X)}, "input has changed"),
        ({"compressor": "zstd"}, "compressor"),
        ({"precision": "fast"}, "precision"),
        ({"memory": "4kB"}, "budget is now 4kB"),
    ],
)
def test_a_changed_job_starts_afresh_and_says_why(change, reason, tmp_path, caplog):
    interrupt(double, tmp_path / "y.zarr")
    job = {"expression": double, "values": X} | change
    result, read = run(path=tmp_path / "y.zarr", **job)
    np.testing.assert_array_equal(result, job["expression"](job["values"]))
    assert read == X.size
    assert reason in caplog.text


def test_a_rewritten_input_chunk_is_a_change(tmp_path, caplog):
    source = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(8, 16), compressors=None)
    with ctrl_c_at_checkpoint(lambda facts: True):
        double(ooc.open(tmp_path / "x.zarr")).store(tmp_path / "y.zarr", memory=MEMORY)
    source[0, 0] = 5
    result = double(ooc.open(tmp_path / "x.zarr")).store(tmp_path / "y.zarr", memory=MEMORY)
    np.testing.assert_array_equal(result.compute(), source[:] * 2)
    assert "x.zarr" in caplog.text


def test_a_larger_budget_reuses_the_earlier_tasks_and_a_refusal_loses_nothing(tmp_path):
    with ctrl_c_at_checkpoint(lambda facts: facts["tasks"] >= 9):
        run(double, tmp_path / "y.zarr")
    with pytest.raises(ooc.MemoryBudgetError):
        run(double, tmp_path / "y.zarr", memory=8)
    interrupt(double, tmp_path / "y.zarr", limit=0, memory="1GB")
    result, read = run(double, tmp_path / "y.zarr", memory=None)
    np.testing.assert_array_equal(result, X * 2)
    assert read < X.size / 2


def test_a_smaller_budget_resumes_if_the_earlier_panels_fit_it(tmp_path):
    interrupt(double, tmp_path / "y.zarr")
    result, read = run(double, tmp_path / "y.zarr", memory="12kB")
    np.testing.assert_array_equal(result, X * 2)
    assert read < X.size


def many_stages(x):
    """Spills, values in memory, stages that are merged, and a triangle."""
    gram = x.T @ x
    return np.cumsum(x - x.mean(0) - x.max(0), 0)[::-1] @ (gram - gram.max()) + x.std()


def retune(monkeypatch):
    """Other rates, other rules of fusion and other chunks."""
    slow = rates.CPU._replace(
        seconds_per=rates.CPU.seconds_per._replace(launches=1e-9, chunk_reads=1, written_bytes=1)
    )
    monkeypatch.setattr(platforms, "rates_for", lambda *_: slow)
    monkeypatch.setattr(cuts, "_MOST_OPERATIONS", 2)
    monkeypatch.setattr(pushdown, "LIMITS", pushdown.Limits(0, 0, 1))
    monkeypatch.setattr(draft, "_SHORT_AXIS", 0)
    monkeypatch.setattr(planner, "_IN_MEMORY_SHARE", 10**6)
    monkeypatch.setattr(planner, "_CHUNK_SHARE", 64)
    monkeypatch.setattr(planner, "_MOST_LANE_LENGTHS", 0)


def stencil(x):
    return np.diff(np.roll(x, 1, 0) - 2 * x, 2, axis=0)


@pytest.mark.parametrize(
    "expression", [double, lambda x: x.std(0), lambda x: x.T @ x, lambda x: (x * x)[1:], stencil, many_stages]
)
def test_a_job_resumes_after_the_planner_is_retuned(expression, tmp_path, monkeypatch, caplog):
    values = np.tile(X, (12, 1)).astype("f8")
    job, lazy = {"values": values, "memory": "100kB", "device": "cpu"}, expression(ooc.asarray(values))
    uninterrupted, work = run(expression, tmp_path / "once.zarr", **job)
    interrupt(expression, tmp_path / "y.zarr", limit=0.9 * work, **job)
    before = str(ooc.explain(lazy, memory="100kB"))
    retune(monkeypatch)
    assert str(ooc.explain(lazy, memory="100kB")) != before

    resumed, rest = run(expression, tmp_path / "y.zarr", **job)

    assert "afresh" not in caplog.text and rest < 0.6 * work
    assert resumed.tobytes() == uninterrupted.tobytes()
    np.testing.assert_allclose(resumed, expression(values), rtol=1e-9, atol=1e-6)


def test_a_state_that_has_changed_its_meaning_is_not_carried_on(tmp_path, monkeypatch, caplog):
    values = np.tile(X, (12, 1)).astype("f8")
    interrupt(lambda x: x.T @ x, tmp_path / "y.zarr", values=values, limit=0.8 * values.size)
    # A later release keeps twice the total.
    step = Contract.step
    monkeypatch.setattr(Contract, "step", lambda self, tile, state, a, b: step(self, tile, state, 2 * a, b))
    monkeypatch.setattr(Contract, "finish", lambda self, tile, state: state / 2)
    monkeypatch.setattr(compiler, "KERNELS", compiler.KernelCache())
    monkeypatch.setattr(decisions, "_state_version", decisions._state_version.__wrapped__)

    result, _ = run(lambda x: x.T @ x, tmp_path / "y.zarr", values)

    assert "keeps its running totals differently" in caplog.text
    np.testing.assert_allclose(result, values.T @ values, atol=1e-9)


def test_a_checkpoint_without_decisions_is_not_carried_on(tmp_path, caplog):
    """As the first release wrote them, which also gave the same expression another digest."""
    interrupt(double, tmp_path / "y.zarr")
    path = str(tmp_path / ".y.zarr.ooc-work/checkpoint")
    facts = checkpoints.read_facts(path)
    del facts["job"]["decisions"]
    facts["job"]["identity"]["expression"] = "0" * 64
    checkpoints.write_checkpoint(path, facts, {})
    result, read = run(double, tmp_path / "y.zarr")
    assert read == X.size and "left by a release of ooc" in caplog.text
    np.testing.assert_array_equal(result, X * 2)


def test_an_input_without_a_fingerprint_never_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(Metered, "fingerprint", lambda self: None)
    interrupt(double, tmp_path / "y.zarr")
    assert os.listdir(tmp_path) == []


def flip_a_bit(path, offset=200):
    data = bytearray(path.read_bytes())
    data[min(offset, len(data) - 1)] ^= 1
    path.write_bytes(data)


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


HARMS = {
    "lost chunk": lambda work: (work / "new/data/c/0/0").unlink(),
    "flipped chunk": lambda work: flip_a_bit(work / "new/data/c/0/0"),
    "short chunk": lambda work: os.truncate(work / "new/data/c/0/0", 2),
    "swapped chunks": lambda work: swap(work / "new/data/c/0/0", work / "new/data/c/1/0"),
    "lost result": lambda work: shutil.rmtree(work / "new"),
    "lost ledger": lambda work: next(work.glob("new/*.ledger")).unlink(),
    "garbled ledger": lambda work: (file := next(work.glob("new/*.ledger"))).write_bytes(
        b"\xff" * file.stat().st_size
    ),
    "flipped checkpoint": lambda work: flip_a_bit(work / "checkpoint"),
    "empty checkpoint": lambda work: os.truncate(work / "checkpoint", 0),
    "flipped npy": lambda work: flip_a_bit(work / "new/data"),
    "short npy": lambda work: os.truncate(work / "new/data", 300),
}


@pytest.mark.parametrize("harm", HARMS)
def test_work_harmed_between_runs_is_done_again(harm, tmp_path, caplog):
    path, layout = (tmp_path / "y.npy", {}) if "npy" in harm else (tmp_path / "y.zarr", {"chunks": (8, 16)})
    interrupt(double, path, **layout)
    HARMS[harm](tmp_path / f".{path.name}.ooc-work")
    result, read = run(double, path, **layout)
    np.testing.assert_array_equal(result, X * 2)
    assert read == X.size
    assert "afresh" in caplog.text


@pytest.mark.parametrize("harmed", [False, True])
def test_shards_that_were_touched_are_checksummed(harmed, tmp_path):
    layout = {"chunks": (4, 8), "shards": (8, 32)}
    interrupt(double, tmp_path / "y.zarr", **layout)
    shard = tmp_path / ".y.zarr.ooc-work/new/data/c/0/1"
    flip_a_bit(shard) if harmed else shard.touch()
    result, read = run(double, tmp_path / "y.zarr", **layout)
    np.testing.assert_array_equal(result, X * 2)
    assert (read == X.size) == harmed


def test_checkpoints_keep_every_type_and_notice_damage(tmp_path):
    path = tmp_path / "checkpoint"
    arrays = {dtype.name: np.arange(6).reshape(2, 3).astype(dtype).T for dtype in SUPPORTED}
    arrays |= {"empty": np.zeros((0, 2)), "scalar": np.asarray(2.5)}
    checkpoints.write_checkpoint(str(path), {}, arrays)
    for name, array in checkpoints.read_arrays(str(path)).items():
        np.testing.assert_array_equal(array, arrays.pop(name), strict=True)
    assert not arrays
    flip_a_bit(path, 10**6)
    with pytest.raises(ooc.CorruptDataError):
        checkpoints.read_arrays(str(path))
