"""The bytes that the process reads stay close to the plan's, whatever the format and the selection."""

import functools

import h5py
import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.memory import MemorySink
from ooc.jobs.compute import plan_in_memory, run
from ooc.options import resolve
from tests.support.measuring import process_reads
from tests.support.reader_checks import write_plain_bed

RANDOM = np.random.default_rng(0)
# Random bits do not compress, so a chunk is as long on disk as the plan counts it.
VALUES = RANDOM.integers(-(2**31), 2**31, (1000, 1500), np.int32)
ROWS, COLUMNS = map(RANDOM.permutation, VALUES.shape)
# Metadata, and the index of each shard once.
OTHER_BYTES = 2**16


def _hdf5(path, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, **layout)


FORMATS = {
    "c.npy": lambda path: np.save(path, VALUES),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(VALUES)),
    "plain.zarr": lambda path: zarr.create_array(path, data=VALUES, chunks=(50, 1500), compressors=None),
    "checked.zarr": lambda path: ooc.asarray(VALUES).store(path, chunks=(250, 300)),
    "zstd.zarr": lambda path: zarr.create_array(path, data=VALUES, chunks=(125, 250)),
    "shards.zarr": lambda path: zarr.create_array(path, data=VALUES, chunks=(500, 50), shards=(1000, 500)),
    "long index.zarr": lambda path: zarr.create_array(
        path, data=VALUES, chunks=(100, 300), shards=(10_000, 9000), compressors=None
    ),
    "flat.h5": _hdf5,
    "chunks.h5": lambda path: _hdf5(path, chunks=(100, 300)),
    "gzip.h5": lambda path: _hdf5(path, chunks=(100, 300), compression="gzip", compression_opts=0),
    "x.npz": lambda path: np.savez(path, x=VALUES),
}
SELECTIONS = {
    "box": lambda x: x[130:870, 110:1300],
    "column": lambda x: x[:, 7],
    "short steps": lambda x: x[::2, ::-3],
    "long steps": lambda x: x[::40, ::500],
    "few rows": lambda x: x[ROWS[:30]],
    "few columns": lambda x: x[:, COLUMNS[:30]],
    "ascending rows": lambda x: x[np.sort(ROWS[:400])],
    "shuffled rows": lambda x: x[ROWS],
    "shuffled columns": lambda x: x[:, COLUMNS],
    "points": lambda x: x[ROWS[:200], COLUMNS[:200]],
    "flat steps": lambda x: x.ravel()[::70],
    "diagonal": lambda x: x.diagonal(),
    "flat columns": lambda x: x.T.ravel(),
    "repeated rows": lambda x: np.repeat(x[:300], 3, 0),
    "both ends": lambda x: np.concatenate([x[:, -5:], x[:, :700]], 1),
    "padded": lambda x: np.pad(x, 2, mode="wrap")[::3],
}
# Every third pair of a format and a selection, and those that need a rule of their own.
PAIRS = {
    *((f, s) for i, f in enumerate(FORMATS) for j, s in enumerate(SELECTIONS) if (i + j) % 3 == 0),
    *((f, s) for f in ("checked.zarr", "zstd.zarr") for s in ("diagonal", "flat steps", "flat columns")),
    *((f, s) for f in ("fortran.npy", "shards.zarr") for s in ("repeated rows", "both ends")),
    ("long index.zarr", "points"),
    ("chunks.h5", "points"),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def opened(name):
        FORMATS[name](path := tmp_path_factory.mktemp("formats") / name)
        found = ooc.open(path)
        return found if isinstance(found, ooc.Array) else found["x"]

    return opened


def planned_and_read(selected, expected):
    options = resolve({"memory": expected.nbytes + 3_000_000})
    # Not `compute`, which would read a small selection without a plan.
    plan, sink = plan_in_memory([selected._node], options), MemorySink(expected.shape, expected.dtype)
    # A first run may also read modules that load on first use.
    for _ in range(2):
        with process_reads() as read:
            run(plan, [sink], options)
        np.testing.assert_array_equal(sink.array, expected)
        if read() <= plan.bytes_read + OTHER_BYTES:
            break
    return plan.bytes_read, read()


@pytest.mark.parametrize(("file", "name"), sorted(PAIRS))
def test_reads_stay_within_a_quarter_of_the_plan(opened, file, name):
    planned, read = planned_and_read(SELECTIONS[name](opened(file)), SELECTIONS[name](VALUES))
    assert read <= 1.25 * planned + OTHER_BYTES


def test_random_samples_of_a_bed_take_one_pass(tmp_path):
    calls, samples = RANDOM.integers(-1, 3, (20_000, 200), np.int8), RANDOM.permutation(20_000)[:256]
    path = write_plain_bed(tmp_path, calls)
    assert max(planned_and_read(ooc.open(path)[samples], calls[samples])) < 1.05 * path.stat().st_size


def test_a_shard_that_changes_is_read_by_its_new_index(tmp_path):
    array = zarr.create_array(
        tmp_path / "x", shape=(8,), dtype="i4", chunks=(2,), shards=(8,), compressors=None
    )
    array[4:] = 1
    reader, out = ooc.open(tmp_path / "x")._node.reader, np.empty(8, "i4")
    reader.read((slice(0, 8),), out)
    array[:2] = 2
    reader.read((slice(0, 8),), out)
    np.testing.assert_array_equal(out, array[:])
