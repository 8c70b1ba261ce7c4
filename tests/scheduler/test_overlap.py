"""The stages of a job share threads and buffers, and overlap, without changing what it reads or makes."""

import threading
import time

import numpy as np
import pytest

import ooc
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.workspaces.resumable import Journal
from ooc.scheduler import execute, room
from ooc.scheduler.runtime import buffers, compiler
from tests.support.measuring import bytes_read

LAYERS, WIDTH, MEMORY = 12, 192, "2MB"
RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((LAYERS, WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
X = RNG.standard_normal((8, WIDTH), np.float32)


def model(weights):
    x = X
    for w in weights:
        x = np.tanh(x @ w)
        x = x - x.mean(1, keepdims=True)
    return x


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    for i, w in enumerate(WEIGHTS):
        np.save(folder / f"{i}.npy", w)
    return model([ooc.open(folder / f"{i}.npy") for i in range(LAYERS)])


def watch(monkeypatch, owner, name, note):
    """A list of `note(*arguments)` for each call."""
    notes, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: notes.append(note(*args)) or original(*args))
    return notes


def test_later_stages_are_read_ahead_and_once_on_the_same_threads(lazy, monkeypatch):
    stages = watch(monkeypatch, execute._Execution, "_run_stage", lambda job, number, *_: number)
    threads = watch(monkeypatch, FlatReader, "read", lambda *_: threading.current_thread())
    with bytes_read(monkeypatch) as sizes:
        found = lazy.compute(memory=MEMORY)
    np.testing.assert_allclose(found, model(WEIGHTS), atol=1e-4)
    assert len(stages) >= LAYERS and sum(sizes) == WEIGHTS.nbytes
    assert threads.count(threading.current_thread()) <= 1 and len(set(threads)) <= 5


def test_values_pass_between_stages_without_a_copy(lazy, monkeypatch):
    copies = watch(monkeypatch, buffers.ValueInMemory, "write", lambda *_: 1)
    np.testing.assert_allclose(lazy.compute(memory=MEMORY), model(WEIGHTS), atol=1e-4)
    assert copies == []


def test_kernels_are_compiled_beside_the_running_stage(lazy, monkeypatch):
    monkeypatch.setattr(compiler, "KERNELS", compiler.KernelCache())
    threads = watch(monkeypatch, compiler, "compiled_phase", lambda *_: threading.current_thread())
    lazy.compute(memory=MEMORY)
    assert 0 < len(threads) < LAYERS and threading.current_thread() not in threads


def test_no_stage_waits_for_tiles_that_were_read_ahead(lazy, monkeypatch):
    monkeypatch.setattr("ooc.scheduler.runtime.overlap._UNRETURNED_BYTES", 0)
    pauses = watch(monkeypatch, time, "sleep", lambda seconds: seconds)
    lazy.compute(memory=MEMORY)
    assert pauses.count(buffers._PAUSES[-1]) == 0


def test_a_failed_read_ahead_stops_the_job_and_its_threads(lazy, monkeypatch):
    def fail(reader, *_):
        if reader.name.endswith("7.npy'"):
            raise OSError("the disk has gone")

    watch(monkeypatch, FlatReader, "read", fail)
    with pytest.raises(OSError, match="the disk has gone"):
        lazy.compute(memory=MEMORY)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ooc-")]


def test_checkpoints_that_stop_the_job_are_rare_and_need_no_copy(lazy, monkeypatch, tmp_path):
    monkeypatch.setattr("ooc.jobs.store_job._BRIEF_SECONDS", 0)
    saves = watch(monkeypatch, Journal, "save", lambda _, checkpoint: checkpoint.arrays)
    lazy.store(tmp_path / "often.zarr", memory=MEMORY)
    assert len(saves) > 2 and all(x.flags.owndata for arrays in saves for x in arrays.values())
    monkeypatch.setattr(room, "MOST_IN_MEMORY_TO_COPY", 0)
    for work_per_cost, expected in [(1e12, False), (0, True)]:
        saves.clear()
        monkeypatch.setattr(execute, "_WORK_PER_COST", work_per_cost)
        found = lazy.store(tmp_path / "rare.zarr", memory=MEMORY, overwrite=True)
        np.testing.assert_allclose(found, model(WEIGHTS), atol=1e-4)
        assert bool(saves) == expected and not any(x.flags.owndata for xs in saves for x in xs.values())


def test_a_tree_of_many_leaves_takes_a_checkpoint_only_when_that_pays(monkeypatch, tmp_path):
    monkeypatch.setattr("ooc.jobs.store_job._BRIEF_SECONDS", 0)
    monkeypatch.setattr(execute, "_WORK_PER_COST", 1e12)
    saves = watch(monkeypatch, Journal, "save", lambda _, checkpoint: checkpoint.stage)
    saved = ooc.save(tmp_path / "tree.zarr", [X + i for i in range(24)])
    np.testing.assert_array_equal(ooc.compute(*saved), [X + i for i in range(24)])
    assert len(saves) == 1
