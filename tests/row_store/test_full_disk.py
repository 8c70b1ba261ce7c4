"""A disk that fills under a table costs neither its last flush nor its pending rows."""

import errno
import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ooc
from ooc.blocks.io import redo_log
from tests.support.storage_faults import SmallDisk, refusing

# Every 32nd row has a block to itself: a flush of them needs 3 blocks for its journal, and 64 for the rows.
SHAPE = (2048, 32)
PLENTY = 10**6


def flushed_once(path, **options):
    table = ooc.memmap(path, mode="w+", shape=SHAPE, **options)
    table[:2] = 1
    table.flush()
    old = np.zeros(SHAPE, np.float32)
    old[:2] = 1
    new = old.copy()
    new[::32] = 2
    return table, old, new


def assert_every_reader_sees(path, expected):
    assert_array_equal(np.load(path), expected)
    assert_array_equal(ooc.open(path).compute(), expected)
    assert_array_equal(np.asarray(ooc.memmap(path, mode="r")), expected)
    assert path.stat().st_size == 128 + expected.nbytes


@pytest.mark.parametrize("free", [0, 1, 5, 40])
@pytest.mark.parametrize("kind", ["sparse", "quota", "no fallocate", "fallocate refused", "snapshot"])
def test_a_flush_that_does_not_fit_changes_nothing(kind, free, tmp_path, monkeypatch):
    table, old, new = flushed_once(path := tmp_path / "t.npy")
    if kind == "snapshot":
        path.write_bytes(path.read_bytes())
    earlier = ooc.open(path)
    disk = SmallDisk(monkeypatch, free, reported=kind in ("sparse", "snapshot"), shared=kind == "snapshot")
    if kind == "no fallocate":
        monkeypatch.delattr(os, "posix_fallocate")
    elif kind == "fallocate refused":
        monkeypatch.setattr(os, "posix_fallocate", refusing(errno.EOPNOTSUPP))
    table[::32] = 2

    with pytest.raises(OSError, match=r"t\.npy.*Nothing was flushed") as caught:
        table.flush()

    assert caught.value.errno == errno.ENOSPC
    assert_every_reader_sees(path, old)
    assert_array_equal(earlier.compute(), old)
    assert_array_equal(np.asarray(table), new)
    disk.free = PLENTY
    table.flush()
    assert_every_reader_sees(path, new)


@pytest.mark.parametrize("reported", [True, False])
def test_a_flush_needs_space_only_for_its_own_rows(reported, tmp_path, monkeypatch):
    table, _, new = flushed_once(path := tmp_path / "t.npy")
    new[1024:] = 0
    SmallDisk(monkeypatch, 31 + 2, reported=reported)
    table[:1024:32] = 2
    table.flush()
    assert_every_reader_sees(path, new)


def test_no_table_is_committed_until_all_have_their_space(tmp_path, monkeypatch):
    (first, old, new), (second, _, _) = (flushed_once(tmp_path / name) for name in ("a.npy", "b.npy"))
    disk = SmallDisk(monkeypatch, 100, reported=False)
    first[::32] = second[::32] = 2
    with pytest.raises(OSError, match=r"b\.npy"):
        ooc.flush(first, second)
    for expected in (old, new):
        for name in ("a.npy", "b.npy"):
            assert_every_reader_sees(tmp_path / name, expected)
        disk.free = PLENTY
        ooc.flush(first, second)


def test_a_journal_that_was_committed_without_its_space_waits_for_it(tmp_path, monkeypatch):
    """As earlier releases left one."""
    table, _, new = flushed_once(path := tmp_path / "t.npy")
    disk = SmallDisk(monkeypatch, 20)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="journal"), table:
        patch.setattr(redo_log, "_reserve", lambda *_: None)
        table[::32] = 2
        table.flush()
    wreck = path.read_bytes()

    for opened in (ooc.open, ooc.memmap):
        with pytest.raises(OSError, match=r"t\.npy.*safe in a journal.*another disk"):
            opened(path)

    assert path.read_bytes() == wreck
    disk.free = PLENTY
    for each in (shutil.copy(path, tmp_path / "copy.npy"), path):
        assert_array_equal(ooc.open(each).compute(), new)


def test_a_change_that_cannot_spill_says_how_far_it_got(tmp_path, monkeypatch):
    table, expected, _ = flushed_once(path := tmp_path / "t.npy", memory="50kB")
    disk = SmallDisk(monkeypatch, 10)
    with pytest.raises(OSError, match=r"t\.npy.*Of the 2,048 rows given, the first \d+ changed") as caught:
        table.add(slice(None), 5)
    done = int(str(caught.value).partition("the first ")[2].split()[0])
    disk.free = PLENTY
    table.add(slice(done, None), 5)
    table.flush()
    assert_every_reader_sees(path, expected + 5)


def test_the_old_file_stays_until_the_new_table_is_on_the_disk(tmp_path, monkeypatch):
    np.save(path := tmp_path / "t.npy", np.arange(5))
    monkeypatch.setattr(os, "fsync", refusing(errno.EDQUOT))
    with pytest.raises(OSError, match=r"t\.npy.*not created"):
        ooc.memmap(path, mode="w+", shape=3)
    assert os.listdir(tmp_path) == ["t.npy"]
    assert_array_equal(np.load(path), np.arange(5))
