"""Chunks that are large enough to be written past the page cache."""

import errno
import os

import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.io import direct_writes, durable, uncached

MIB = 2**20
fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.skipif(not direct_writes.SUPPORTED, reason="needs Linux")


@pytest.fixture
def direct(monkeypatch, tmp_path):
    """The sizes of the direct writes, on a disk that never counts as slow."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct writes")
    sizes, pwrite = [], os.pwrite

    def noted(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            sizes.append(len(data))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", noted)
    for name in ("_slow_writes", "_paused"):
        monkeypatch.setattr(direct_writes, name, direct_writes.Counter())
    monkeypatch.setattr(direct_writes, "_SLOW_BYTES_PER_SECOND", 0)
    monkeypatch.setattr(uncached, "_last_read", {})
    return sizes


def written(path, lengths):
    pieces = [np.random.default_rng(n).bytes(n) for n in lengths]
    with durable.opened(str(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        assert direct_writes.fill(descriptor, pieces, sum(lengths)) == (sum(lengths), pieces[-1])
    assert path.read_bytes() == b"".join(pieces)


@pytest.mark.parametrize("lengths", [[3 * MIB, 4], [2 * MIB], [3, 5 * MIB + 1, 0, 4], [70_001] * 50])
def test_pieces_of_any_length_make_the_file(direct, tmp_path, lengths):
    written(tmp_path / "x", lengths)
    assert sum(direct) > 0.9 * sum(lengths)


def test_a_file_system_that_refuses_is_written_the_usual_way(direct, tmp_path, monkeypatch):
    pwrite = os.pwrite

    def refusing(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwrite(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", refusing)
        written(tmp_path / "x", [5 * MIB, 4])
    written(tmp_path / "x", [5 * MIB, 4])
    assert not direct


def test_a_slow_disk_is_written_the_usual_way_for_a_while(direct, tmp_path, monkeypatch):
    monkeypatch.setattr(direct_writes, "_SLOW_BYTES_PER_SECOND", 1e30)
    monkeypatch.setattr(direct_writes, "_MOST_SLOW_WRITES", 2)
    monkeypatch.setattr(direct_writes, "_FILES_PAUSED", 3)
    counts = []
    for _ in range(5):
        written(tmp_path / "x", [2 * MIB, 4])
        counts.append(len(direct))
    assert counts == [2, 2, 2, 2, 4]


def test_a_disk_that_is_being_read_is_written_the_usual_way(direct, tmp_path, monkeypatch):
    monkeypatch.setattr(uncached, "_BUSY_SECONDS", 10**6)
    uncached._note_speed(uncached.Counter(), tmp_path.stat().st_dev, MIB, 0)
    written(tmp_path / "x", [4 * MIB])
    assert not direct


def test_a_result_is_written_directly_and_zarr_reads_it(direct, tmp_path):
    values = np.random.default_rng(0).standard_normal((1100, 700))
    ooc.asarray(values).store(tmp_path / "x.zarr", chunks=(600, 700), memory="100MB")
    assert sum(direct) > 0.9 * values.nbytes
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "x.zarr")[...], values)
