"""Reads that are large enough to bypass the page cache."""

import os

import numpy as np
import psutil
import pytest

import ooc
from ooc.blocks.io import batched, uncached
from ooc.blocks.io.blobs import LocalBlob


@pytest.fixture
def cold_file(tmp_path, monkeypatch):
    """An open file that seems never to be cached, and its bytes."""
    if not uncached.SUPPORTED:
        pytest.skip("needs Linux")
    data, path = np.random.default_rng(0).integers(256, size=3 * 2**20, dtype="u1"), tmp_path / "x"
    data.tofile(path)
    monkeypatch.setattr(uncached, "_is_cached", lambda *_: False)
    monkeypatch.setattr(uncached, "_slow_reads", uncached.Counter())
    with LocalBlob(str(path)) as blob:
        if not uncached.read_uncached(blob.fd, 0, np.empty(2**21, "u1")):
            pytest.skip("this file system has no direct reads")
        yield blob, data


@pytest.mark.parametrize("offset", [0, 3, 128, 4095, 4096])
@pytest.mark.parametrize("place", [0, 64, 4090])
def test_direct_reads_at_any_alignment(cold_file, offset, place):
    (blob, data), memory = cold_file, np.zeros(2**21 + 2**14, "u1")
    start = -memory.ctypes.data % 4096 + place
    out = memory[start : start + 2**21 + 5]
    blob.read_into(offset, out)
    np.testing.assert_array_equal(out, data[offset : offset + len(out)])
    assert not memory[:start].any() and not memory[start + len(out) :].any()


@pytest.mark.parametrize("lacking", [1, 5000, 2**20])
def test_direct_reads_notice_a_short_file(cold_file, lacking):
    blob, data = cold_file
    with pytest.raises(ooc.CorruptDataError, match="truncated"):
        blob.read_into(len(data) - 2**21 + lacking, np.empty(2**21, "u1"))


def rows_of(data, offset, stride, shape):
    return np.ndarray(shape, "u1", data, offset, (stride, 1))


@pytest.mark.parametrize(("stride", "length"), [(8192, 4096), (9001, 4999), (10_000, 9_999)])
def test_direct_reads_of_rows(cold_file, monkeypatch, stride, length):
    monkeypatch.setattr(uncached, "_slow_rows", uncached.Counter())
    (blob, data), memory = cold_file, np.zeros((300, length + 7), "u1")
    os.truncate(f"/proc/self/fd/{blob.fd}", len(data) - 5)
    for offset in (0, 128, len(data) - 5 - 299 * stride - length):
        if not uncached.read_rows_uncached(blob.fd, offset, stride, memory[:, :length]):
            assert offset == 0
            pytest.skip("this system reads no batches of sectors")
        np.testing.assert_array_equal(memory[:, :length], rows_of(data, offset, stride, (300, length)))
        assert not memory[:, length:].any()
    with pytest.raises(ooc.CorruptDataError, match="truncated"):
        blob.read_rows(offset + 1, stride, memory[:, :length])


def test_rows_are_read_the_usual_way_where_batches_are_refused(cold_file, monkeypatch):
    monkeypatch.setattr(uncached, "_slow_rows", uncached.Counter())
    monkeypatch.setattr(batched, "_CALLS", None)
    (blob, data), out = cold_file, np.zeros((300, 4096), "u1")
    blob.read_rows(3, 9000, out)
    np.testing.assert_array_equal(out, rows_of(data, 3, 9000, out.shape))


def test_a_slow_disk_goes_back_to_the_cache(cold_file, monkeypatch):
    monkeypatch.setattr(uncached, "_SLOW_BYTES_PER_SECOND", float("inf"))
    direct = [bool(uncached.read_uncached(cold_file[0].fd, 0, np.empty(2**21, "u1"))) for _ in range(20)]
    assert direct[0] and not any(direct[10:])


@pytest.mark.skipif(not uncached.SUPPORTED, reason="needs Linux")
def test_cached_bytes_come_from_the_cache(tmp_path):
    (tmp_path / "x").write_bytes(os.urandom(2**21))
    with LocalBlob(str(tmp_path / "x")) as blob:
        assert not uncached.read_uncached(blob.fd, 0, np.empty(2**21, "u1"))


@pytest.mark.skipif(not uncached.SUPPORTED, reason="needs Linux")
def test_what_is_not_cached_is_noticed_without_pythons_flag(tmp_path, monkeypatch):
    """conda-forge's Python has no `os.RWF_NOWAIT`, and should not lose the direct reads for that."""
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    disks = [disk for disk in psutil.disk_partitions() if disk.fstype in ("ext4", "xfs")]
    devices = {os.stat(disk.mountpoint).st_dev for disk in disks if os.path.exists(disk.mountpoint)}
    if tmp_path.stat().st_dev not in devices:
        pytest.skip("not every file system can say what is cached")
    (tmp_path / "x").write_bytes(os.urandom(2**21))
    with open(tmp_path / "x", "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        # Looking at a page starts to read it, and now and then the disk answers in time.
        assert not all(uncached._is_cached(file.fileno(), offset) for offset in range(0, 2**21, 2**14))
