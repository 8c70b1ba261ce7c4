"""A flush is all or nothing, wherever it is stopped."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ooc
from ooc.blocks.opening import open_reader

NAMES = ("a.npy", "sub/b.npy")
OLD = np.arange(24, dtype=np.float32).reshape(8, 3)
ROWS = [1, 2, 6]
NEW = OLD + np.float32(100) * np.isin(np.arange(8), ROWS)[:, None]

# One process imports ooc and forks a victim for each system call that changes a file. It never computes
# with JAX, so forking is safe. A write is torn in half, unless it is a footer, which lies in one sector.
KILLER = """
    import itertools, os, shutil, signal, sys
    import ooc

    memmap, flush = ooc.memmap, ooc.flush
    source, target, action = sys.argv[1:]

    def die_at(step):
        calls = itertools.count()
        def fatal(real):
            def call(descriptor, *args):
                if next(calls) == step:
                    if real.__name__ == "pwrite" and len(args[0]) != 64:
                        real(descriptor, args[0][: len(args[0]) // 2], args[1])
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(descriptor, *args)
            return call
        os.pwrite, os.fsync, os.ftruncate = map(fatal, (os.pwrite, os.fsync, os.ftruncate))

    for step in itertools.count():
        folder = shutil.copytree(source, f"{target}/{step:03}")
        if not os.fork():
            if action == "flush":
                tables = [memmap(f"{folder}/a.npy", memory=250), memmap(f"{folder}/sub/b.npy")]
                for table in tables:
                    table.add([1, 2, 6], 100)
                die_at(step)
                flush(*tables)
            else:
                die_at(step)
                memmap(f"{folder}/a.npy", mode="r")
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status != -signal.SIGKILL:
            sys.exit(status)
"""


def make_tables(folder):
    (folder / "sub").mkdir(parents=True)
    for name in NAMES:
        np.save(folder / name, OLD)
    return folder


def kill_at_every_step(source, target, action):
    command = [sys.executable, "-c", textwrap.dedent(KILLER), source, target, action]
    subprocess.run(command, check=True, timeout=120)
    return sorted(target.iterdir())


@pytest.fixture(scope="module")
def wrecks(tmp_path_factory):
    root = tmp_path_factory.mktemp("kills")
    return kill_at_every_step(make_tables(root / "source"), root / "wrecks", "flush")


@pytest.fixture
def mixed(wrecks, tmp_path):
    """A wreck in which NumPy sees some of the new rows."""
    wreck = next(w for w in wrecks if version(np.load(w / "a.npy")) == "mixed")
    return shutil.copytree(wreck, tmp_path / "mixed")


def version(values):
    return "old" if np.array_equal(values, OLD) else "new" if np.array_equal(values, NEW) else "mixed"


def by_table(path):
    return np.asarray(ooc.memmap(path, mode="r"))


def by_open(path):
    return ooc.open(path).compute()


def by_numpy_memmap(path):
    return ooc.asarray(np.load(path, mmap_mode="r")).compute()


@pytest.mark.parametrize("names", [NAMES, NAMES[::-1]])
@pytest.mark.parametrize("read", [by_table, by_open, by_numpy_memmap])
def test_a_kill_at_any_step_leaves_both_tables_old_or_both_new(wrecks, tmp_path, read, names):
    seen = []
    for wreck in wrecks:
        folder = shutil.copytree(wreck, tmp_path / wreck.name)
        first, second = (version(read(folder / name)) for name in names)
        assert first == second, wreck.name
        assert {(folder / name).stat().st_size for name in names} == {128 + OLD.nbytes}
        seen.append(first)
    assert [name for name, _ in itertools.groupby(seen)] == ["old", "new"]


def test_a_kill_during_recovery_loses_nothing(wrecks, tmp_path):
    # The first wreck that counts as committed: only one of the two files knows it.
    copies = (shutil.copytree(wreck, tmp_path / wreck.name) for wreck in wrecks)
    committed = next(
        w for w, c in zip(wrecks, copies, strict=True) if version(by_table(c / "a.npy")) == "new"
    )
    folders = kill_at_every_step(committed, tmp_path / "again", "recover")
    assert len(folders) > 4
    for folder in folders:
        assert [version(by_table(folder / name)) for name in NAMES[::-1]] == ["new", "new"]


def test_the_journal_follows_a_renamed_file(mixed, tmp_path):
    (mixed / "a.npy").rename(tmp_path / "moved.npy")
    assert version(by_table(tmp_path / "moved.npy")) == "new"
    assert version(by_table(mixed / "sub/b.npy")) == "new"


def test_the_journal_goes_with_a_replaced_file(mixed):
    np.save(mixed / "a.npy", OLD)
    assert version(by_table(mixed / "a.npy")) == "old"


def test_a_damaged_journal_is_an_error(mixed):
    data = bytearray((mixed / "a.npy").read_bytes())
    data[data.rindex(NEW[6].tobytes())] ^= 1
    (mixed / "a.npy").write_bytes(data)
    with pytest.raises(ooc.CorruptDataError, match="journal"):
        open_reader(mixed / "a.npy")


def test_a_table_that_was_already_open_mends_the_flush_of_another(mixed, tmp_path):
    np.save(path := tmp_path / "t.npy", OLD)
    table = ooc.memmap(path, mode="r")
    path.write_bytes((mixed / "a.npy").read_bytes())
    assert version(table[:]) == "new"


def test_a_full_disk_at_any_write_can_be_retried(tmp_path, monkeypatch):
    real = os.pwrite
    for step in itertools.count():
        folder = make_tables(tmp_path / str(step))
        tables = [ooc.memmap(folder / name, memory=250) for name in NAMES]
        for table in tables:
            table.add(ROWS, 100)
        calls = itertools.count()

        def pwrite(*args, calls=calls, step=step):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", pwrite)
            try:
                ooc.flush(*tables)
                break
            except OSError:
                pass
        assert {version(by_table(folder / name)) for name in NAMES} in ({"old"}, {"new"})
        ooc.flush(*tables)
        assert [version(np.load(folder / name)) for name in NAMES] == ["new", "new"]
    assert step > 10


def test_each_step_is_synced_before_the_next_depends_on_it(tmp_path, monkeypatch):
    tables = [ooc.memmap(make_tables(tmp_path / str(i)) / "a.npy") for i in range(2)]
    for table in tables:
        table.add(ROWS, 100)
    events = []
    pwrite, fsync, ftruncate = os.pwrite, os.fsync, os.ftruncate

    def logged_pwrite(descriptor, data, offset):
        marks = len(data) == 64 and data[10] == 1
        events.append("row" if offset < 128 + OLD.nbytes else "mark" if marks else "journal")
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", logged_pwrite)
    monkeypatch.setattr(os, "fsync", lambda descriptor: (events.append("sync"), fsync(descriptor)))
    monkeypatch.setattr(os, "ftruncate", lambda *args: (events.append("cut"), ftruncate(*args)))
    ooc.flush(*tables)
    steps = [name for name, _ in itertools.groupby(events)]
    assert steps == 2 * ["journal", "sync"] + 2 * ["mark", "sync"] + 2 * ["row", "sync", "cut"]
