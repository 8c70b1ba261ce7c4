"""What earlier releases stored still opens. They wrote these fixtures, so never regenerate one."""

import base64
import json
import shutil
import zlib

import numpy as np
import pytest

import ooc
from ooc.blocks.dtypes import BFLOAT16
from tests.support.folders import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
X = np.arange(35, dtype=np.float32).reshape(5, 7)


def test_a_version_1_array():
    np.testing.assert_array_equal(ooc.open(FIXTURES / "v1-array.zarr").compute(), X, strict=True)


def test_a_version_1_array_in_compressed_shards():
    values = np.arange(99, dtype=np.float32).reshape(11, 9)
    np.testing.assert_array_equal(ooc.open(FIXTURES / "v1-sharded.zarr").compute(), values, strict=True)


def test_a_version_1_tree():
    tree = ooc.load(FIXTURES / "v1-tree.zarr")
    assert (sorted(tree), tree["rest"][0], type(tree["rest"])) == (["key", "rest", "weights"], None, tuple)
    np.testing.assert_array_equal(tree["weights"][0].compute(), X[:2].astype(BFLOAT16), strict=True)
    assert tree["rest"][1].compute() == 7
    assert str(tree["key"].dtype) == "key<fry>"


def test_a_version_1_recording():
    (recording,) = ooc.compute(ooc.load(FIXTURES / "v1-recording.zarr"))
    weights = np.multiply.outer(np.arange(5, dtype="i4"), np.arange(6, dtype="i4").reshape(2, 3))
    assert sorted(recording) == ["layer/weights", "loss"]
    np.testing.assert_array_equal(recording["loss"], np.arange(5, dtype="f4") / 2, strict=True)
    np.testing.assert_array_equal(recording["layer/weights"], weights, strict=True)


@pytest.mark.parametrize("name", ["array", "sharded", "tree", "recording"])
def test_version_1_stores_verify(name, tmp_path):
    store = shutil.copytree(FIXTURES / f"v1-{name}.zarr", tmp_path / "x.zarr")
    ooc.verify(store)
    chunk = next(path for path in sorted(store.rglob("0")) if path.is_file())
    chunk.write_bytes(bytes(byte ^ 1 for byte in chunk.read_bytes()))
    with pytest.raises(ooc.CorruptDataError):
        ooc.verify(store)


@pytest.mark.parametrize(
    "opened", [ooc.open, lambda path: ooc.memmap(path, mode="r")], ids=["open", "memmap"]
)
def test_a_committed_version_1_journal_is_applied(opened, tmp_path):
    """A flush that added 100 to three rows of both tables was killed before it changed any."""
    folder = shutil.copytree(FIXTURES / "v1-tables", tmp_path / "tables")
    old = np.arange(24, dtype=np.float32).reshape(8, 3)
    added = np.float32(100) * np.isin(np.arange(8), [1, 2, 6])[:, None]
    np.testing.assert_array_equal(np.load(folder / "a.npy"), old)
    for name, before in (("a.npy", old), ("b.npy", -old)):
        np.testing.assert_array_equal(np.asarray(opened(folder / name)[:]), before + added, strict=True)
        np.testing.assert_array_equal(np.load(folder / name), before + added)


def test_the_checksums_of_the_metadata_stay_as_they_were_first_stored(tmp_path):
    """Were one computed otherwise, every store that holds it would be called damaged."""

    def checksum(*values):
        return f"{zlib.crc32(json.dumps(values, sort_keys=True, separators=(',', ':')).encode()):08x}"

    ooc.asarray(X * (X > 13)).store(tmp_path / "x.zarr", chunks=(2, 7), shards=(4, 7), compressor="zstd")
    ooc.save(tmp_path / "t.zarr", [1])
    array, tree = (
        json.loads((tmp_path / name / "zarr.json").read_text())["attributes"]["ooc"]
        for name in ("x.zarr", "t.zarr")
    )
    assert zlib.decompress(base64.b64decode(array["zero_chunks"])) == b"\x01"
    assert array["checksum"] == checksum("float32", array["id"], True, [5, 7], array["zero_chunks"])
    chunk, index = [[0, 1], False, ["crc32c", "zstd"], False], [[0, 1, 2], False, ["crc32c"], False]
    assert array["layout_checksum"] == checksum([2, 7], [4, 7], ["default", "/"], True, chunk, [False, index])
    assert tree["checksum"] == checksum(tree["id"], tree["tree"])
