"""Local files read the same whichever of its optional calls the system has."""

import errno
import os

import numpy as np
import pytest

from ooc.blocks.io import blobs
from ooc.blocks.io.places import LocalPlace

DATA = np.random.default_rng(0).integers(0, 256, (40, 100), np.uint8)


def assert_reads_right(folder):
    DATA.tofile(folder / "x")
    LocalPlace(str(folder)).announce(["x", "absent"])
    with LocalPlace(str(folder / "x")).open() as blob:
        assert blob.read(7, 5000) == DATA.tobytes()[7:]
        for columns in (slice(0, 100), slice(3, 50)):
            rows = np.zeros((40, 128), np.uint8)[:, columns]
            blob.read_rows(columns.start, 100, rows)
            np.testing.assert_array_equal(rows, DATA[:, columns])


@pytest.mark.parametrize(
    "absent",
    ["preadv", "RWF_NOWAIT", "RWF_NOWAIT posix_fadvise", "RWF_NOWAIT POSIX_FADV_WILLNEED", "O_NONBLOCK"],
)
def test_reading_without(absent, tmp_path, monkeypatch):
    for name in absent.split():
        monkeypatch.delattr(os, name, raising=False)
    assert_reads_right(tmp_path)


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="needs preadv")
def test_calls_that_exist_and_refuse(tmp_path, monkeypatch):
    preadv = os.preadv

    def limited_preadv(descriptor, buffers, offset, flags=0):
        if flags:
            raise NotImplementedError("preadv2 is unavailable")
        if sum(map(len, buffers)) > 250:
            raise OSError(errno.EINVAL, "too long")
        return preadv(descriptor, buffers, offset)

    def refuse(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(blobs, "_LONGEST_READ", 250)
    monkeypatch.setattr(os, "preadv", limited_preadv)
    monkeypatch.setattr(os, "posix_fadvise", refuse, raising=False)
    assert_reads_right(tmp_path)
