"""`store`: what it writes, what it replaces and what it refuses."""

import errno
import json
import os
import warnings
from types import SimpleNamespace

import numcodecs
import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.dtypes import BFLOAT16

X = np.arange(35, dtype=np.float32).reshape(5, 7)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"chunks": 2},
        {"chunks": (-1, 3), "compressor": "blosc"},
        {"chunks": (2, 3), "shards": (4, 6), "compressor": "zstd"},
        {"shards": (4, 4)},
        {"compressor": zarr.codecs.ZstdCodec(level=7, checksum=True)},
        {"compressor": zarr.codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")},
        {"compressor": zarr.codecs.BloscCodec()},
        {"compressor": numcodecs.Blosc("zlib", 3, numcodecs.Blosc.AUTOSHUFFLE)},
        {"compressor": numcodecs.GZip(2)},
        {"compressor": numcodecs.LZ4()},
        {"compressor": numcodecs.LZMA()},
    ],
)
def test_layouts_open_in_zarr_and_dask(layout, tmp_path):
    dask_array = pytest.importorskip("dask.array")
    path = tmp_path / "deep" / "er" / "x.zarr"
    stored = (ooc.asarray(X, chunks=(3, 2)) + 1).store(path, memory="64kB", **layout)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numcodecs codecs")
        theirs = zarr.open_array(path)
        for values in (stored.compute(), theirs[:], dask_array.from_zarr(path).compute(scheduler="sync")):
            np.testing.assert_array_equal(values, X + 1, strict=True)
    assert (stored.chunks, theirs.shards) == (theirs.chunks, layout.get("shards"))
    assert len(theirs.compressors) == 1 + ("compressor" in layout)
    assert os.listdir(path.parent) == ["x.zarr"]


@pytest.mark.parametrize("name", ["x.zarr", "x.NPY"])
@pytest.mark.parametrize("shape", [(), (3, 0), (0,), (1,), (2, 3, 4)])
def test_odd_shapes(shape, name, tmp_path):
    values = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    stored = ooc.asarray(values).store(tmp_path / name)
    theirs = np.load(tmp_path / name) if name == "x.NPY" else zarr.open_array(tmp_path / name)[...]
    np.testing.assert_array_equal(theirs, values, strict=True)
    np.testing.assert_array_equal(stored.compute(), values, strict=True)


def test_bfloat16_goes_in_and_out(tmp_path):
    stored = ooc.asarray(X.astype(BFLOAT16)).store(tmp_path / "x.zarr")
    assert json.loads((tmp_path / "x.zarr/zarr.json").read_text())["data_type"] == "bfloat16"
    np.testing.assert_array_equal(stored.compute(), X.astype(BFLOAT16), strict=True)
    with pytest.raises(TypeError, match="bfloat16"):
        stored.store(tmp_path / "x.npy")


@pytest.mark.parametrize("name", ["x.zarr", "x.npy"])
def test_a_result_replaces_its_own_source(name, tmp_path):
    old = ooc.asarray(X).store(tmp_path / name)
    new = (old + 1).store(tmp_path / name, overwrite=True, memory="8kB")
    new = (new.T @ new).store(tmp_path / name, overwrite=True, memory="8kB")
    np.testing.assert_array_equal(new.compute(), (X + 1).T @ (X + 1))
    with pytest.raises(OSError, match=name):
        old.compute()


def test_several_targets_can_swap(tmp_path):
    a, b = tmp_path / "a.zarr", str(tmp_path / "b.npy")
    first = ooc.store({a: ooc.asarray(X), b: ooc.asarray(-X)})
    second = ooc.store({b: first[a], a: first[b]}, overwrite=True)
    assert list(second) == [b, a]
    np.testing.assert_array_equal(np.load(b), X)
    np.testing.assert_array_equal(second[a].compute(), -X)
    assert ooc.store({}) == {}
    for other in (f"{tmp_path}/./c.zarr", tmp_path / "c.zarr/inner"):
        with pytest.raises(ValueError, match="overlap"):
            ooc.store({tmp_path / "c.zarr": second[a], other: second[b]})


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("x.zarr", {"chunks": (2,)}, ValueError, "chunks"),
        ("x.zarr", {"chunks": (0, 2)}, ValueError, "chunks"),
        ("x.zarr", {"chunks": (2.5, 2)}, TypeError, "chunks"),
        ("x.zarr", {"chunks": (2, 2), "shards": (3, 4)}, ValueError, "multiple"),
        ("x.zarr", {"compressor": "rar"}, ValueError, "'zstd'"),
        ("x.zarr", {"compressor": numcodecs.Pickle()}, ValueError, "compressor"),
        ("x.zarr", {"compressor": numcodecs.GZip(99)}, ValueError, "settings"),
        ("x.zarr", {"compressor": numcodecs.Zstd(-(10**6))}, ValueError, "level must be from"),
        ("x.zarr", {"compressor": numcodecs.Zstd(2.5)}, ValueError, "level must be from"),
        ("x.zarr", {"compressor": numcodecs.Blosc(shuffle=-2)}, ValueError, "shuffle"),
        ("x.zarr", {"compressor": numcodecs.Blosc(blocksize=-1)}, ValueError, "blocksize"),
        ("x.zarr", {"compressor": {"name": "gzip", "configuration": {"x": 1}}}, ValueError, "no setting"),
        ("x.zarr", {"chunks": (10**9, 10**9)}, ValueError, r"^chunks=.* 4EB"),
        ("x.zarr", {"chunks": 10**30}, ValueError, "^chunks="),
        ("x.zarr", {"shards": (2**30, 2**30)}, ValueError, "^shards="),
        ("x.zarr", {"chunks": (10**5, 10**5), "memory": "1GB"}, ooc.MemoryBudgetError, "chunks"),
        ("x.zarr", {"dimension_names": ["y"]}, ValueError, "dimension_names"),
        ("x.zarr", {"dimension_names": ["y", 1]}, TypeError, "dimension_names"),
        ("x.zarr", {"dimension_names": {"y", "x"}}, TypeError, "dimension_names"),
        ("x.npy", {"dimension_names": ["y", "x"]}, ValueError, "dimension names"),
        ("x.zarr", {"compressor": 5}, TypeError, "compressor"),
        ("x.zarr", {"memory": "lots"}, ValueError, "memory"),
        ("x.zarr", {"memory": 8}, ooc.MemoryBudgetError, "memory"),
        ("x.zarr", {"device": "abacus"}, ValueError, "abacus"),
        ("x.zarr", {"overwrite": "no"}, TypeError, "overwrite"),
        ("x.zarr", {"scratch": __file__}, NotADirectoryError, "scratch"),
        ("x.npy", {"chunks": 2}, ValueError, "no chunks"),
        ("x.h5", {}, ValueError, "does not write"),
    ],
)
def test_bad_arguments_leave_nothing(name, arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        ooc.asarray(X).store(tmp_path / "new" / name, **arguments)
    assert os.listdir(tmp_path) == []


def test_a_read_only_folder_is_named(tmp_path, monkeypatch):
    # Permissions do not bind root, which runs the tests in containers.
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    with pytest.raises(PermissionError, match=r"x\.zarr.*read-only"):
        ooc.asarray(X).store(tmp_path / "x.zarr")


def test_damage_met_on_the_way_leaves_nothing(tmp_path):
    x = ooc.asarray(np.ones((64, 64))).store(tmp_path / "x.zarr", chunks=8)
    (tmp_path / "x.zarr/c/7/7").unlink()
    with pytest.raises(ooc.CorruptDataError, match="c/7/7"):
        (x + 1).store(tmp_path / "new/y.zarr", memory="16kB")
    assert os.listdir(tmp_path) == ["x.zarr"]


def test_overwrite_replaces_only_array_stores(tmp_path):
    x = ooc.asarray(X)
    (tmp_path / "documents/2024").mkdir(parents=True)
    (tmp_path / "thesis.npy").write_text("Chapter 1")
    x.store(tmp_path / "annotated.zarr")
    (tmp_path / "annotated.zarr/notes.txt").write_text("mine")
    zarr.open_group(tmp_path / "group.zarr").create_array("a", data=X)
    ooc.save(tmp_path / "tree.zarr", {"a": X})
    before = contents(tmp_path)

    for name in os.listdir(tmp_path):
        with pytest.raises(FileExistsError, match="overwrite=True to replace"):
            x.store(tmp_path / name)
        with pytest.raises(FileExistsError, match="nothing but an array store"):
            x.store(tmp_path / name, overwrite=True)
        if name != "tree.zarr":
            with pytest.raises((FileExistsError, ValueError)):
                ooc.save(tmp_path / name, [x], overwrite=True)
    for name in ("annotated.zarr/c", "tree.zarr/a"):
        with pytest.raises(ValueError, match="lies inside"):
            x.store(tmp_path / name, overwrite=True)
    with pytest.raises(NotADirectoryError):
        x.store(tmp_path / "thesis.npy/x.zarr")

    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_members_of_other_peoples_groups(version, tmp_path):
    path = tmp_path / "g.zarr"
    zarr.open_group(path, zarr_format=version).create_array("a", data=X, chunks=(2, 2))
    if version == 3:
        ooc.asarray(X.T).store(path / "a", overwrite=True)
        assert [(name, a.shape) for name, a in zarr.open_group(path).members()] == [("a", (7, 5))]
    else:
        with pytest.raises(ValueError, match="Zarr v2 group"):
            ooc.asarray(X.T).store(path / "a", overwrite=True)
    zarr.consolidate_metadata(path)
    with pytest.raises(ValueError, match="consolidated"):
        ooc.asarray(X).store(path / "a", overwrite=True)


def test_overwrite_keeps_links_and_permissions(tmp_path):
    real = tmp_path / ("long" * 62)
    zarr.create_array(real, data=X, chunks=(2, 2), zarr_format=2)
    real.chmod(0o700)
    (tmp_path / "link").symlink_to(real)
    ooc.asarray(-X).store(tmp_path / "link", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert real.stat().st_mode & 0o777 == 0o700
    np.testing.assert_array_equal(zarr.open_array(real)[:], -X)


@pytest.mark.parametrize(
    ("blocks", "inodes", "message"), [(2, 1000, r"needs .*kB.* 8.19kB is free"), (999, 5, "36 files")]
)
def test_a_job_that_cannot_fit_is_refused(blocks, inodes, message, tmp_path, monkeypatch):
    disk = SimpleNamespace(f_frsize=4096, f_blocks=1000, f_bavail=blocks, f_files=1000, f_favail=inodes)
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    with pytest.raises(OSError, match=message) as caught:
        ooc.asarray(X).store(tmp_path / "x.zarr", chunks=1)
    assert caught.value.errno == errno.ENOSPC
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["x.zarr", "x.npy"])
def test_a_petabyte_is_refused_at_once(name, tmp_path):
    with pytest.raises(OSError, match="8PB"):
        ooc.broadcast_to(ooc.asarray(1.0), (10**8, 10**7)).store(tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_clean_leaves_what_is_not_ours(tmp_path):
    ooc.asarray(X).store(tmp_path / "x.zarr")
    (tmp_path / ".notes.ooc-work").mkdir()
    (tmp_path / ".notes.ooc-work/mine.txt").write_text("mine")
    before = contents(tmp_path)
    assert ooc.clean(tmp_path) == 0
    assert contents(tmp_path) == before
    with pytest.raises(FileNotFoundError):
        ooc.clean(tmp_path / "absent")


@pytest.mark.parametrize("scratch", ["y.zarr", "y.zarr/spills"])
def test_scratch_in_the_target_is_refused_before_any_work(scratch, tmp_path):
    with pytest.raises(ValueError, match="lies in the target"):
        ooc.ones(3).store(tmp_path / "y.zarr", scratch=tmp_path / scratch)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "compressor",
    [
        *("zstd", "gzip", "blosc", "lz4", "lz4hc", "blosclz", "zlib"),
        *(numcodecs.GZip(level) for level in (-1, 0, True, np.int64(9))),
        *(numcodecs.Zstd(level) for level in (-(2**17), 0, np.int8(19))),
        numcodecs.Zstd(checksum=1),
        numcodecs.Blosc(clevel=0, shuffle=0, blocksize=256, typesize=3),
        numcodecs.Blosc(shuffle=np.int64(-1)),
    ],
    ids=repr,
)
def test_other_libraries_open_what_any_setting_writes(compressor, dtype, tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    ooc.asarray(X.astype(dtype)).store(tmp_path / "x.zarr", compressor=compressor)
    opened = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/x.zarr"}).result()
    for values in (zarr.open_array(tmp_path / "x.zarr")[:], opened.read().result()):
        np.testing.assert_array_equal(values, X.astype(dtype), strict=True)


def test_more_axes_than_any_reader_takes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="33 axes, and a stored array"):
        ooc.asarray(np.ones((1,) * 33)).store(tmp_path / "x.zarr")
    assert os.listdir(tmp_path) == []


def test_xarray_opens_named_dimensions_and_an_overwrite_keeps_them(tmp_path):
    xarray = pytest.importorskip("xarray")
    path, x = tmp_path / "d.zarr", ooc.asarray(X)
    xarray.Dataset({"a": (("y", "x"), X)}).to_zarr(path, consolidated=False)
    (x + 1).store(path / "a", overwrite=True)
    x.T.store(path / "b", dimension_names=["x", "y"])
    ooc.store({path / "b": -x.T}, overwrite=True)
    x[0].store(path / "c", dimension_names="x")
    expected = xarray.Dataset({"a": (("y", "x"), X + 1), "b": (("x", "y"), -X.T), "c": ("x", X[0])})
    xarray.testing.assert_equal(xarray.open_zarr(path, consolidated=False, chunks=None), expected)

    x.store(path / "a", overwrite=True, dimension_names=("row", None))
    x.store(path / "c", overwrite=True)
    names = [zarr.open_array(path / name).metadata.dimension_names for name in "ac"]
    assert names == [("row", None), None]
