"""Whole jobs on each kind of input, under a budget that forces many tiles."""

import h5py
import numpy as np
import pytest
import zarr

import ooc
from tests.support.reader_checks import flip_bit, sample, write_plain_bed

X = sample((61, 47), "int8") % 4 - 1


def fortran_npy(folder):
    np.save(folder / "a.npy", np.asfortranarray(X))
    return ooc.open(folder / "a.npy")


def compressed_npz(folder):
    np.savez_compressed(folder / "a.npz", X)
    return ooc.open(folder / "a.npz")


def sharded_zarr(folder):
    zarr.create_array(folder, data=X, chunks=(8, 5), shards=(16, 10))
    return ooc.open(folder)


def chunked_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(7, 9), compression="gzip")
    return ooc.open(folder / "a.h5", key="x")


def bed(folder):
    return ooc.open(write_plain_bed(folder, X))


def memmap(folder):
    np.save(folder / "a.npy", X[::-1])
    return ooc.asarray(np.load(folder / "a.npy", "r")[::-1])


def dask(folder):
    return ooc.asarray(pytest.importorskip("dask.array").from_array(X, (31, 16)))


@pytest.mark.parametrize(
    "source", [fortran_npy, compressed_npz, sharded_zarr, chunked_hdf5, bed, memmap, dask]
)
def test_a_reduction_over_a_slice(tmp_path, source):
    result = source(tmp_path)[3:, 1::2].sum(0).compute(memory="12kB")
    np.testing.assert_array_equal(result, X[3:, 1::2].sum(0), strict=True)


def test_a_job_notices_damage_and_replacement(tmp_path):
    path = tmp_path / "a.zarr"
    old = ooc.asarray(X).store(path, chunks=(32, 32))
    new = ooc.asarray(X + 1).store(path, chunks=(32, 32), overwrite=True)
    with pytest.raises(OSError, match="replaced"):
        old.compute()
    np.testing.assert_array_equal(new.compute(), X + 1)
    flip_bit(path / "c/1/0", 1000)
    with pytest.raises(ooc.CorruptDataError, match="c/1/0"):
        new[32, 0].compute()
