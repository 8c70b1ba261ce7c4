"""Systems that lack a call, and file systems and sandboxes that refuse one or count nothing."""

import errno
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import zarr
from numpy.testing import assert_array_equal

import ooc
from ooc.blocks.io import durable, optional_calls, space
from ooc.blocks.transactions import locks
from tests.support.folders import ROOT
from tests.support.storage_faults import refusing

X = np.arange(600 * 1000, dtype=np.float32).reshape(600, 1000)
REFUSALS = pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM])
# What some POSIX system or build of Python lacks, and then what only Windows lacks.
OPTIONAL = """RWF_NOWAIT O_DIRECT posix_fadvise POSIX_FADV_WILLNEED POSIX_FADV_RANDOM posix_fallocate
    sched_getaffinity statvfs preadv"""
POSIX_ONLY = "pread pwrite register_at_fork O_NOFOLLOW O_NONBLOCK uname sysconf"

PRELUDE = """
import ctypes, os, sys
# The libraries look at the real system, as their builds for the other would.
import jax, numpy as np, psutil, zarr

for name in sys.argv[1].split():
    vars(os).pop(name, None)
sys.modules.update(dict.fromkeys(sys.argv[2].split()))

def library(name, *args, load=ctypes.CDLL, **kwargs):
    return load(name, *args, **kwargs) if name else object()

ctypes.CDLL = library
import ooc

X = np.load("x.npy")
for name in ("x.npy", "x.zarr"):
    np.testing.assert_array_equal(ooc.open(name)[:, :10].compute(), X[:, :10])
    np.testing.assert_array_equal((ooc.open(name) + 1).compute(), X + 1)
np.testing.assert_array_equal(ooc.memmap("x.npy", mode="r")[::7], X[::7])
"""


def run_without(folder, attributes, modules, program):
    """Read, and then run `program`, with these gone and a C library that has no optional function."""
    np.save(folder / "x.npy", X)
    zarr.create_array(folder / "x.zarr", data=X, chunks=(300, 1000), compressors=None)
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), attributes, modules]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_reading_and_writing_need_no_optional_call(tmp_path):
    program = """
        (ooc.open("x.zarr") + 1).store("x.zarr", overwrite=True)
        (ooc.open("x.npy") + 1).persist(memory="2MB", scratch=".").store("y.npy")
        with ooc.memmap("t.npy", mode="w+", shape=X.shape, memory="1MB") as table:
            table[:] = X + 1
    """
    run_without(tmp_path, OPTIONAL, "", program)
    for found in (
        zarr.open(tmp_path / "x.zarr")[:],
        np.load(tmp_path / "y.npy"),
        np.load(tmp_path / "t.npy"),
    ):
        assert_array_equal(found, X + 1)


def test_without_posix_reading_works_and_writing_says_why_not(tmp_path):
    program = """
        x = ooc.open("x.npy")
        for name in set(ooc.__all__) - {"genomics"}:
            getattr(ooc, name)
        for write in (
            lambda: x.store("new/y.zarr"),
            lambda: x.store("x.npy", overwrite=True),
            lambda: ooc.save("y.zarr", [x]),
            lambda: (x + 1).persist(memory="2MB", scratch="."),
            lambda: ooc.recorder("y.zarr").__enter__(),
            lambda: ooc.memmap("x.npy", mode="w+", shape=3),
            lambda: ooc.memmap("x.npy").add(0, 1),
        ):
            try:
                write()
                raise AssertionError("it wrote")
            except OSError as error:
                assert "POSIX system" in str(error), error
    """
    run_without(tmp_path, f"{OPTIONAL} {POSIX_ONLY}", "fcntl pwd grp resource termios", program)
    assert sorted(os.listdir(tmp_path)) == ["x.npy", "x.zarr"]
    assert_array_equal(np.load(tmp_path / "x.npy"), X)


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.EPERM])
def test_a_read_at_an_offset_has_a_substitute(code, tmp_path, monkeypatch):
    (tmp_path / "f").write_bytes(b"0123456789")
    if code:
        monkeypatch.setattr(os, "preadv", refusing(code))
    else:
        monkeypatch.delattr(os, "preadv")
    with open(tmp_path / "f", "rb") as file:
        found = [optional_calls.read_bytes(file.fileno(), 4, offset) for offset in (8, 2, 10)]
    assert found == [b"89", b"2345", b""]


@REFUSALS
def test_writing_goes_on_where_calls_are_refused(code, tmp_path, monkeypatch):
    for name in ("posix_fadvise", "posix_fallocate", "fsync", "statvfs", "utime"):
        monkeypatch.setattr(os, name, refusing(code), raising=False)
    values = X[:40, :50]
    with ooc.memmap(tmp_path / "t.npy", mode="w+", shape=values.shape, memory="10kB") as table:
        table[:] = values
    ooc.asarray(values).store(tmp_path / "x.zarr", chunks=(10, 50), memory="20kB")
    assert_array_equal(np.load(tmp_path / "t.npy"), values)
    assert_array_equal(zarr.open(tmp_path / "x.zarr")[:], values)
    assert_array_equal(ooc.open(tmp_path / "x.zarr").compute(), values)


def test_only_a_folder_may_go_unsynced_for_lack_of_rights(tmp_path, monkeypatch):
    (tmp_path / "f").touch()
    monkeypatch.setattr(os, "fsync", refusing(errno.EACCES))
    durable.sync_path(str(tmp_path))
    with pytest.raises(PermissionError):
        durable.sync_path(str(tmp_path / "f"))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EPERM])
def test_without_file_locks_tables_are_read_only_and_stores_work(code, tmp_path, monkeypatch):
    np.save(path := tmp_path / "t.npy", X[:5])
    monkeypatch.setattr("fcntl.flock", refusing(code))
    table = ooc.memmap(path)
    for write in (lambda: table.add(0, 1), lambda: ooc.memmap(path, mode="w+", shape=3)):
        with pytest.raises(OSError, match=r"t\.npy.*file locks"):
            write()
    assert_array_equal(table[:], X[:5])
    ooc.asarray(table).store(tmp_path / "x.zarr")
    assert_array_equal(zarr.open(tmp_path / "x.zarr")[:], X[:5])
    assert sorted(os.listdir(tmp_path)) == ["t.npy", "x.zarr"]


def test_without_file_locks_a_journal_is_left_alone(tmp_path, monkeypatch):
    wreck = (ROOT / "tests/fixtures/v1-tables/a.npy").read_bytes()
    (tmp_path / "a.npy").write_bytes(wreck)
    monkeypatch.setattr("fcntl.flock", refusing(errno.ENOLCK))
    with pytest.raises(OSError, match=r"a\.npy.*unfinished flush"):
        ooc.open(tmp_path / "a.npy")
    assert (tmp_path / "a.npy").read_bytes() == wreck


def test_without_file_locks_a_name_that_cannot_be_written_is_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", refusing(errno.ENOLCK))
    monkeypatch.setattr(os, "pwrite", refusing(errno.ENOSPC))
    with pytest.raises(OSError, match=r"No space.*lock"):
        locks.LockedFolder(str(tmp_path / "work"), "x.zarr")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
def test_without_proc_stores_work_and_a_living_owner_keeps_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "absent"))
    monkeypatch.setattr(psutil, "disk_partitions", refusing(errno.ENOENT))
    monkeypatch.setattr("ooc.options._default_budget", ooc.options._default_budget.__wrapped__)
    ooc.asarray(X[:5]).store(tmp_path / "x.zarr")
    assert_array_equal(zarr.open(tmp_path / "x.zarr")[:], X[:5])
    owner = locks.this_process()
    assert (locks.is_alive(owner), locks.is_alive(owner | {"pid": 2**30})) == (True, False)


@pytest.mark.parametrize(
    "counts",
    [
        {"f_favail": -1},
        {"f_favail": 2**64 - 1},
        {"f_favail": 0},
        {"f_favail": -1, "f_files": 0},
        {"f_favail": 0, "f_files": 0},
        {"f_favail": 2, "f_files": 1},
        {"f_bavail": 0, "f_blocks": 0},
        {"f_bavail": -1, "f_blocks": -1},
        {"f_bavail": -1},
        {"f_frsize": 0},
    ],
    ids=str,
)
def test_what_a_file_system_does_not_count_stops_no_store(counts, tmp_path, monkeypatch):
    usual = {"f_frsize": 4096, "f_blocks": 1000, "f_bavail": 900, "f_files": 1000, "f_favail": 900}
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(**usual | counts))
    ooc.asarray(X[:4, :4]).store(tmp_path / "x.zarr", chunks=(1, 4))
    assert_array_equal(zarr.open(tmp_path / "x.zarr")[:], X[:4, :4])


@pytest.mark.parametrize(("blocks", "left"), [(8, 10_000 - 4096), (0, 2000)])
def test_written_files_count_by_their_blocks_if_those_are_counted(blocks, left, monkeypatch):
    monkeypatch.setattr(space, "file_stats", lambda _: [SimpleNamespace(st_size=8000, st_blocks=blocks)])
    assert space.Need("f", "spills", 10_000, 3).less(["f/x"]) == space.Need("f", "spills", left, 2)
