"""Sinks and scratch space, without the engine."""

import errno
import gc
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tensorstore
import zarr

import ooc
from ooc.blocks.boxes import chunks_in, whole_box
from ooc.blocks.dtypes import BEYOND_NUMPY, SUPPORTED
from ooc.blocks.formats.zarr.compressors import codec_metadata
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.io import durable, space
from ooc.blocks.io.ledger import ledger_marks
from ooc.blocks.io.strided import padded_pieces
from ooc.blocks.transactions import locks
from ooc.blocks.transactions.targets import LocalTarget
from ooc.blocks.workspaces.cleaning import clean
from ooc.blocks.workspaces.scratch import Scratch
from tests.support.storage_faults import intercepted

FLOAT = np.dtype(np.float32)


def write_in_blocks(sink, values, block):
    for _, _, box in chunks_in(whole_box(values.shape), block):
        sink.write(tuple(side.start for side in box), values[(*box, ...)])


def commit(path, kind, encoding, values, block):
    with LocalTarget(str(path), kind, overwrite=False) as target:
        target.begin()
        write_in_blocks(target.sink(encoding), values, block)
        target.finish()
        target.publish()


def read_all(reader):
    out = np.empty(reader.shape, reader.dtype)
    reader.read(whole_box(reader.shape), out)
    return out


@pytest.mark.parametrize("seed", range(45))
def test_random_layouts_read_back_in_other_libraries(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dtype, shape = SUPPORTED[seed % len(SUPPORTED)], tuple(rng.integers(1, 8, seed % 4).tolist())
    chunks = tuple(rng.integers(2, 5, len(shape)).tolist())
    shards = tuple(side * int(rng.integers(1, 3)) for side in chunks) if rng.random() < 0.5 else None
    codec = codec_metadata(rng.choice([None, None, "zstd", "gzip", "blosc", "lz4"]), dtype)
    encoding = Encoding(shape, dtype, chunks, shards, codec)
    values = np.asarray(rng.integers(0, 100, shape[::-1])).astype(dtype).T
    block = tuple(side * int(rng.integers(1, 3)) for side in encoding.file_shape)

    commit(path := tmp_path / "x.zarr", "array", encoding, values, block)

    spec = {"driver": "zarr3", "kvstore": f"file://{path}/", "fill_missing_data_reads": False}
    assert tensorstore.open(spec).result().read().result().tobytes() == values.tobytes()
    assert all(encoding.is_intact(path / key) for key in encoding.all_keys())
    if codec is None:
        assert sum((path / key).stat().st_size for key in encoding.all_keys()) == encoding.stored_bytes
    if dtype not in BEYOND_NUMPY:
        np.testing.assert_array_equal(zarr.open_array(path)[...], values, strict=True)
        commit(tmp_path / "x.npy", "npy", encoding, values, chunks)
        np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), values, strict=True)


@pytest.mark.parametrize("limit", [4, 12, 20, 100, 1000])
def test_pieces_join_into_the_padded_chunk(limit):
    values = np.arange(24, dtype=FLOAT).reshape(2, 3, 4)
    pieces = [piece.tobytes() for piece in padded_pieces(values, (3, 5, 6), FLOAT, limit)]
    assert b"".join(pieces) == np.pad(values, [(0, 1), (0, 2), (0, 2)]).tobytes()
    assert max(map(len, pieces)) <= limit


@pytest.mark.parametrize(
    ("kind", "compressor", "units"), [("npy", None, 0.3), ("array", None, 0.3), ("array", "zstd", 3)]
)
def test_a_strided_block_is_staged_within_the_planned_memory(kind, compressor, units, tmp_path):
    values = np.random.default_rng(0).random((1024, 2048), FLOAT)
    encoding = Encoding(values.shape, FLOAT, (1024, 1024), None, codec_metadata(compressor, FLOAT))
    tracemalloc.start()
    try:
        commit(tmp_path / "x", kind, encoding, values, encoding.chunks)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= units * encoding.chunk_bytes
    np.testing.assert_array_equal(
        np.load(tmp_path / "x") if kind == "npy" else zarr.open(tmp_path / "x")[:], values
    )


def test_pickled_copies_write_the_same_chunks_at_once(tmp_path):
    values = np.arange(400, dtype=FLOAT).reshape(20, 20)
    with LocalTarget(str(tmp_path / "x.zarr"), "array", overwrite=False) as target:
        target.begin()
        sink = target.sink(Encoding(values.shape, FLOAT, (6, 6)))

        def work(_):
            copy = pickle.loads(pickle.dumps(sink))
            write_in_blocks(copy, values, (6, 12))
            copy.sync()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert sink.damage(ledger_marks(target.side)) is None
        np.testing.assert_array_equal(read_all(sink.reader()), values)
        target.finish()
        target.publish()
    np.testing.assert_array_equal(zarr.open(tmp_path / "x.zarr")[:], values)


def test_a_gap_is_never_committed(tmp_path):
    with pytest.raises(OSError, match="c/1"):
        commit(tmp_path / "x.zarr", "array", Encoding((8,), FLOAT, (4,)), np.ones(4, FLOAT), (4,))
    with pytest.raises(ValueError, match="whole files"):
        commit(tmp_path / "x.zarr", "array", Encoding((8,), FLOAT, (4,)), np.ones(8, FLOAT), (3,))
    assert os.listdir(tmp_path) == []


def test_short_writes_are_continued(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: pwrite(descriptor, data[:3], offset))
    durable.write_file(str(tmp_path / "f"), b"abcdefg", b"hijk")
    assert (tmp_path / "f").read_bytes() == b"abcdefghijk"


def test_spills_last_as_long_as_their_readers(tmp_path):
    scratch, values = Scratch(str(tmp_path)), np.arange(6, dtype=FLOAT)
    assert os.listdir(tmp_path) == []
    descriptors, readers = psutil.Process().num_fds(), []
    for _ in range(20):
        scratch = Scratch(str(tmp_path))
        for name in ("kept", "unread"):
            sink = scratch.spill(name, (6,), FLOAT, (4,))
            pickle.loads(pickle.dumps(sink)).write((0,), values)
            if name == "kept":
                readers.append(sink.reader())
    del scratch, sink
    assert psutil.Process().num_fds() <= descriptors + 1
    assert len(list(tmp_path.glob("*/*/c"))) == 20
    copy = pickle.loads(pickle.dumps(readers[0]))
    np.testing.assert_array_equal(read_all(copy), values)

    readers.clear()
    gc.collect()

    assert os.listdir(tmp_path) == []


def test_close_removes_spills_that_have_readers(tmp_path):
    scratch = Scratch(str(tmp_path))
    reader = scratch.spill("a", (6,), FLOAT, (4,)).reader()
    scratch.close()
    assert os.listdir(tmp_path) == []
    with pytest.raises(OSError, match="missing"):
        read_all(reader)


@pytest.mark.parametrize(("ending", "left"), [("pass", 0), ("os._exit(0)", 1)])
def test_spills_of_an_ended_process_are_removed(ending, left, tmp_path):
    program = (
        "import os, sys, numpy as np; from ooc.blocks.workspaces.scratch import Scratch\n"
        "reader = Scratch(sys.argv[1]).spill('a', (2,), np.dtype('f4'), (2,)).reader()\n"
        f"assert 'jax' not in sys.modules; {ending}"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert len(os.listdir(tmp_path)) == left
    Scratch(str(tmp_path))
    assert os.listdir(tmp_path) == []


def test_default_scratch_avoids_ram(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert space.default_scratch() == str(tmp_path.resolve())
    mounts.append(SimpleNamespace(mountpoint=str(tmp_path.resolve().parent), fstype="tmpfs"))
    assert space.default_scratch() != str(tmp_path.resolve())
    mounts[0].fstype = "tmpfs"
    with pytest.raises(OSError, match="scratch="):
        space.default_scratch()


def test_scratch_states_what_does_not_fit(tmp_path):
    with pytest.raises(OSError, match=r"needs 1EB.*is free") as caught:
        Scratch(str(tmp_path / "new")).require(10**18, 1)
    assert caught.value.errno == errno.ENOSPC


def test_without_file_locks_the_recorded_owner_decides(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", unsupported)
    path = str(tmp_path / "work")
    first = locks.LockedFolder(path, "x.zarr")
    with pytest.raises(BlockingIOError, match=str(os.getpid())):
        locks.LockedFolder(path, "x.zarr")
    first.release()
    locks.LockedFolder(path, "x.zarr").release()
    (tmp_path / "work/lock").write_text(json.dumps(locks.this_process() | {"started": 0}))
    locks.LockedFolder(path, "x.zarr").remove()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("kind", ["array", "npy"])
def test_a_ledger_that_met_a_full_disk_still_lists_every_write(kind, tmp_path, monkeypatch):
    pwrite = os.pwrite

    def tearing(descriptor, data, offset):
        pwrite(descriptor, data[:5], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    with LocalTarget(str(tmp_path / "x"), kind, overwrite=False) as target:
        target.begin()
        sink = target.sink(Encoding((8,), FLOAT, (4,)))
        sink.write((0,), np.ones(4, FLOAT))
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "pwrite", tearing)
            sink.sync()
        sink.write((4,), np.ones(4, FLOAT))
        sink.sync()
        marks = ledger_marks(target.side)
        assert list(marks.values()) == [2 * 8 * sink.record_length]
        assert sink.damage(marks) is None


def test_cleaning_creates_no_file(tmp_path, monkeypatch):
    (tmp_path / ".empty.ooc-work").mkdir()
    locks.LockedFolder(str(tmp_path / ".x.ooc-work"), "x").release()
    (tmp_path / ".x.ooc-work/chunk").write_bytes(b"12345")
    with intercepted(refuse_new_space):
        clean(tmp_path)
    assert os.listdir(tmp_path) == []


def refuse_new_space(operation, path):
    if operation in ("write", "mkdir") or (operation == "create" and not os.path.exists(path)):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_nothing_is_kept_for_spills_and_tables_that_have_gone(tmp_path):
    def census(rounds):
        for i in rounds:
            sink = Scratch(str(tmp_path / str(i))).spill("a", (6,), FLOAT, (6,))
            sink.write((0,), np.ones(6, FLOAT))
            sink.reader()
            with ooc.config(memory=1000 + i), ooc.memmap(tmp_path / f"{i}.npy", mode="w+", shape=40) as table:
                table[:] = i
        del sink, table
        gc.collect()
        return np.array([len(gc.get_objects()), psutil.Process().num_fds()])

    before = census(range(2))
    objects, descriptors = census(range(2, 22)) - before
    assert objects < 20 and descriptors <= 0


def test_a_crowded_folder_is_removed_without_following_its_links(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").write_text("kept")
    for i in range(20):
        (tmp_path / f"tree/c/{i}").mkdir(parents=True)
        (tmp_path / f"tree/c/{i}/0").write_text("chunk")
    (tmp_path / "tree/c/link").symlink_to(kept)
    durable.remove(str(tmp_path / "tree"))
    assert list(tmp_path.iterdir()) == [kept] and (kept / "file").read_text() == "kept"
