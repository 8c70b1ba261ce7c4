"""Files of several MiB, cached and not, which take the fast ways of reading and writing.

CI also runs these on conda-forge's Python, with no test library but pytest, h5py and safetensors.
"""

import os

import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr
from numpy.testing import assert_array_equal

import ooc
from ooc.blocks.io import uncached

X = np.random.default_rng(0).integers(1000, size=(1100, 1500)).astype(np.float32)
CHUNKS = (550, 750)


def write_zarr(path, **options):
    zarr.create_array(path, data=X, **{"chunks": CHUNKS, "compressors": None} | options)


def write_hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, **options)


WRITERS = {
    "x.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "swapped.npy": lambda path: np.save(path, X.astype(">f4")),
    "x.npz": lambda path: np.savez(path, x=X),
    "x.raw": X.tofile,
    "x.safetensors": lambda path: safetensors.numpy.save_file({"x": X}, path),
    "x.h5": write_hdf5,
    "chunked.h5": lambda path: write_hdf5(path, chunks=CHUNKS),
    "x.zarr": write_zarr,
    "zstd.zarr": lambda path: write_zarr(path, compressors=zarr.codecs.ZstdCodec(level=1)),
    "sharded.zarr": lambda path: write_zarr(path, shards=X.shape),
    "v2.zarr": lambda path: write_zarr(path, zarr_format=2),
}


def evict(path):
    """Drop the files at or under `path` from the page cache, where the system can."""
    for file in (path, *path.rglob("*")) if hasattr(os, "posix_fadvise") else ():
        if file.is_file():
            with open(file, "rb") as stream:
                os.fsync(stream)
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(autouse=True)
def the_disk_counts_as_fast(monkeypatch):
    monkeypatch.setattr(uncached, "_slow_reads", uncached.Counter())


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_cached_and_not(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    options = {"shape": X.shape, "dtype": X.dtype} if path.suffix == ".raw" else {}
    x = ooc.open(path, **options)
    for cached in (True, False):
        for part in (np.s_[:], np.s_[100:900, 200:300]):
            if not cached:
                evict(path)
            assert_array_equal(x[part].compute(), X[part], strict=True)


def test_genotypes_read_cached_and_not(tmp_path):
    samples, variants = 4000, 2200
    packed = np.random.default_rng(0).integers(256, size=(variants, samples // 4), dtype=np.uint8)
    (path := tmp_path / "x.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    path.with_suffix(".fam").write_text("".join(f"f s{i} 0 0 0 -9\n" for i in range(samples)))
    path.with_suffix(".bim").write_text("".join(f"1 v{i} 0 {i + 1} A C\n" for i in range(variants)))
    codes = (packed[:, :, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(variants, samples)
    for _ in range(2):
        assert_array_equal(ooc.open(path).compute(), np.array([2, -1, 1, 0], np.int8)[codes].T)
        evict(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("y.npy", {}),
        ("y.zarr", {"chunks": CHUNKS}),
        ("y.zarr", {"chunks": CHUNKS, "compressor": "zstd"}),
        ("y.zarr", {"chunks": CHUNKS, "shards": X.shape}),
    ],
)
def test_stores_read_back_cached_and_not(name, options, tmp_path):
    np.save(tmp_path / "x.npy", X)
    x, path = ooc.open(tmp_path / "x.npy"), tmp_path / name
    x.store(path, **options)
    (ooc.open(path) + 1).store(path, overwrite=True, **options)
    assert_array_equal(np.load(path) if name == "y.npy" else zarr.open_array(path)[:], X + 1, strict=True)
    for _ in range(2):
        assert_array_equal(ooc.open(path).compute(), X + 1, strict=True)
        evict(path)
    ooc.verify(path)


def test_spills_read_back(tmp_path):
    np.save(tmp_path / "x.npy", X)
    kept = (ooc.open(tmp_path / "x.npy") + 1).persist(memory="6MB", scratch=tmp_path / "scratch")
    assert list(tmp_path.glob("scratch/*/*/c"))
    evict(tmp_path / "scratch")
    assert_array_equal(kept.compute(), X + 1, strict=True)


def test_a_table_flushes_and_reads_cold(tmp_path):
    with ooc.memmap(path := tmp_path / "t.npy", mode="w+", shape=X.shape, memory="8MB") as table:
        table[::2] = X[::2]
        table.flush()
        table[1::2] = X[1::2]
    assert_array_equal(np.load(path), X)
    evict(path)
    assert_array_equal(table[::3], X[::3])
