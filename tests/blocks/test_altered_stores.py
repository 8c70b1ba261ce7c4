"""Stores of ooc's whose metadata has changed since: by damage, or through another library."""

import json
import shutil

import numcodecs
import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.opening import open_reader
from tests.support.folders import ROOT
from tests.support.reader_checks import read_all, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = sample((70, 6))
X[10:20] = 0
X[40:60, :3] = 0
LAYOUTS = {
    "plain": {"chunks": (10, 3)},
    "gzip": {"chunks": (10, 3), "compressor": "gzip"},
    "shards": {"chunks": (10, 3), "shards": (20, 3), "compressor": "zstd"},
}


@pytest.fixture(params=LAYOUTS)
def path(request, tmp_path):
    ooc.asarray(X).store(tmp_path / "x.zarr", **LAYOUTS[request.param])
    return tmp_path / "x.zarr"


def values(path):
    return read_all(open_reader(path))


def alter(path, old, new):
    text = (path / "zarr.json").read_text()
    assert old in text
    (path / "zarr.json").write_text(text.replace(old, new, 1))


def annotate(path):
    zarr.open_array(path).attrs["units"] = "m"


def with_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": f"file://{path}"}
    return pytest.importorskip("tensorstore").open(spec).result()


def copy(source, target, **layout):
    array = zarr.open_array(source)
    return zarr.from_array(target, data=array, attributes=dict(array.attrs), **layout)


def test_no_flipped_bit_in_the_metadata_gives_other_values(tmp_path):
    path = tmp_path / "x.zarr"
    ooc.asarray(X[:20]).store(path, chunks=(10, 6), shards=(20, 6))
    text, opened = (path / "zarr.json").read_bytes(), 0
    for position, bit in np.ndindex(len(text), 3):
        (path / "zarr.json").write_bytes(
            text[:position] + bytes([text[position] ^ 1 << bit]) + text[position + 1 :]
        )
        try:
            found = values(path)
        except ooc.CorruptDataError:
            continue
        except ValueError as error:
            assert "newer ooc" in str(error) or "extension" in str(error)
            continue
        np.testing.assert_array_equal(found, X[:20], strict=True)
        opened += 1
    # Only the names of optional fields can change unnoticed.
    assert opened < len(text) * 3 // 4


@pytest.mark.parametrize("annotated", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [("70", "50"), ("70", "90"), ("70", "69"), ("float32", "int32"), ("10,", "5,"), ('"/"', '"."')],
)
def test_altered_metadata_is_damage(path, old, new, annotated):
    if annotated:
        annotate(path)
    alter(path, old, new)
    for use in (ooc.open, ooc.verify):
        with pytest.raises(ooc.CorruptDataError, match=r"Either zarr\.json is damaged, or another library"):
            use(path)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "complex64"])
@pytest.mark.parametrize(
    "compressor", [None, "blosc", numcodecs.Zstd(checksum=True), numcodecs.LZMA()], ids=repr
)
def test_annotation_changes_nothing(tmp_path, dtype, compressor):
    path, x = tmp_path / "x.zarr", X.astype(dtype)
    before = ooc.asarray(x).store(path, chunks=(30, 6), compressor=compressor)
    annotate(path)
    np.testing.assert_array_equal(before.compute(), x, strict=True)
    if not isinstance(compressor, numcodecs.LZMA):
        with_tensorstore(path).resize(exclusive_max=[60, 6]).result()
        x = x[:60]
    np.testing.assert_array_equal(values(path), x, strict=True)
    (path / "c/1/0").unlink()
    with pytest.raises(ooc.CorruptDataError, match="c/1/0"):
        values(path)


RESIZES = {
    "shrunk": lambda path: zarr.open_array(path).resize((35, 3)),
    "emptied": lambda path: zarr.open_array(path).resize((0, 6)),
    "appended": lambda path: zarr.open_array(path).append(np.pad(X[:3], [(0, 40), (0, 0)])),
    "widened": lambda path: zarr.open_array(path).append(X[:, :2], axis=1),
    "by TensorStore": lambda path: with_tensorstore(path).resize(exclusive_max=[35, 6]).result(),
}


@pytest.mark.parametrize("resize", RESIZES)
def test_a_resize_that_the_chunks_show_opens(path, resize):
    RESIZES[resize](path)
    np.testing.assert_array_equal(values(path), zarr.open_array(path)[:], strict=True)
    ooc.verify(path)
    if resize != "emptied":
        (path / "c/0/0").unlink()
        with pytest.raises(ooc.CorruptDataError, match="c/0/0"):
            values(path)


def test_values_appended_within_the_last_chunk_show_the_resize(tmp_path):
    ooc.asarray(X).store(tmp_path / "x.zarr", chunks=(64, 6))
    zarr.open_array(tmp_path / "x.zarr").append(X[:2])
    np.testing.assert_array_equal(values(tmp_path / "x.zarr"), np.concatenate([X, X[:2]]))


@pytest.mark.parametrize("rows", [69, 100])
def test_a_resize_that_leaves_no_trace_gets_advice_that_works(path, rows):
    zarr.open_array(path).resize((rows, 6))
    with pytest.raises(ooc.CorruptDataError, match=r"damaged, or another library has resized.*del zarr"):
        ooc.open(path)
    del zarr.open_array(path).attrs["ooc"]
    np.testing.assert_array_equal(values(path), zarr.open_array(path)[:])


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"chunks": (5, 6), "shards": None},
        {"compressors": None},
        {"fill_value": 1},
        {"chunk_key_encoding": {"name": "v2"}},
    ],
    ids=str,
)
def test_a_copy_without_its_chunks_of_zeros_opens(path, layout):
    copy(path, path.with_name("copy"), **layout)
    np.testing.assert_array_equal(values(path.with_name("copy")), X, strict=True)
    ooc.verify(path.with_name("copy"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_of_a_store_in_a_bucket_opens(bucket, layout, tmp_path):
    ooc.asarray(X).store(f"{bucket.url}/x.zarr", **LAYOUTS[layout])
    copy(bucket.download(tmp_path) / "x.zarr", tmp_path / "copy")
    np.testing.assert_array_equal(values(tmp_path / "copy"), X, strict=True)
    (tmp_path / "copy/c/0/1").unlink()
    with pytest.raises(ooc.CorruptDataError, match="c/0/1' is missing"):
        values(tmp_path / "copy")


def test_a_name_for_two_axes_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'n' more than once"):
        ooc.asarray(X).store(tmp_path / "x.zarr", dimension_names=("n", "n"))
    ooc.asarray(X).store(tmp_path / "x.zarr", dimension_names=(None, None))
    np.testing.assert_array_equal(with_tensorstore(tmp_path / "x.zarr").read().result(), X)


def test_a_lost_chunk_is_still_an_error(path):
    copy(path, copied := path.with_name("copy"))
    annotate(annotated := shutil.copytree(path, path.with_name("annotated")))
    zeros = "c/2/0" if zarr.open_array(path).shards else "c/1/0"
    for store, key in ((path, zeros), (copied, "c/0/1"), (annotated, "c/0/1")):
        (store / key).unlink()
        with pytest.raises(ooc.CorruptDataError, match=f"{key}' is missing"):
            values(store)


@pytest.mark.parametrize("name", ["array", "sharded"])
def test_stores_without_a_checksum_open_after_other_libraries(name, tmp_path):
    path = shutil.copytree(ROOT / "tests" / "fixtures" / f"v1-{name}.zarr", tmp_path / "x.zarr")
    annotate(path)
    zarr.open_array(path).resize((4, 7))
    np.testing.assert_array_equal(values(path), zarr.open_array(path)[:])
    copied = copy(path, tmp_path / "copy", chunks=(1, 1), shards=None, compressors=None)
    np.testing.assert_array_equal(values(tmp_path / "copy"), copied[:])


def test_the_description_of_a_tree_has_a_checksum(tmp_path):
    path = tmp_path / "t.zarr"
    ooc.save(path, {"a1": X, "b": {0.1: -X}})
    zarr.open_group(path).attrs["step"] = 3
    np.testing.assert_array_equal(ooc.load(path)["b"][0.1].compute(), -X)
    fields = json.loads((path / "zarr.json").read_text())
    fields["attributes"]["ooc"]["tree"]["keys"][0] = "a3"
    (path / "zarr.json").write_text(json.dumps(fields))
    for use in (ooc.load, ooc.verify):
        with pytest.raises(ooc.CorruptDataError, match="checksum"):
            use(path)
    np.testing.assert_array_equal(ooc.open(path, key="a1").compute(), X)


def test_the_checksums_of_a_recording(tmp_path):
    with ooc.recorder(tmp_path / "r.zarr") as record:
        for row in X[:3]:
            record("row", row)
    alter(tmp_path / "r.zarr/row", "[3, 6]", "[2, 6]")
    with pytest.raises(ooc.CorruptDataError, match="its shape is"):
        ooc.load(tmp_path / "r.zarr")
