"""Zarr stores written by zarr-python and TensorStore, whole and damaged."""

import json
import shutil
import tracemalloc
import zipfile

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import ooc
from ooc.blocks.formats.zarr.reader import zarr_reader
from ooc.blocks.opening import open_reader
from tests.support.reader_checks import assert_reads, flip_bit, read_all, read_box, sample, write_own_store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CRC = codecs.Crc32cCodec()
V2 = {"zarr_format": 2}
LAYOUTS = {
    "zstd": {},
    "raw": {"compressors": None},
    "crc": {"compressors": CRC},
    "big-endian": {"compressors": CRC, "serializer": codecs.BytesCodec(endian="big")},
    "blosc-crc": {"compressors": [codecs.BloscCodec(), CRC]},
    "crc-zstd": {"compressors": [CRC, codecs.ZstdCodec()]},
    "gzip": {"compressors": codecs.GzipCodec()},
    "column-major": {"compressors": CRC, "filters": codecs.TransposeCodec(order=(2, 1, 0))},
    "rotated": {"filters": codecs.TransposeCodec(order=(1, 2, 0))},
    "dotted": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "shards": {"shards": (6, 4, 4)},
    "raw-shards": {"shards": {"shape": (6, 8, 4), "index_location": "start"}, "compressors": CRC},
    "delta": {"filters": {"name": "numcodecs.delta", "configuration": {"dtype": "int32"}}},
    "v2": V2,
    "v2-fortran": {**V2, "order": "F", "compressors": None},
    "v2-nested": {**V2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2-delta": {**V2, "filters": numcodecs.Delta("i4"), "order": "F"},
    **{f"v2-{n}": {**V2, "compressors": {"id": n}} for n in ("blosc", "lz4", "zlib", "bz2", "lzma")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_absent_chunks(tmp_path, layout):
    x = sample((7, 6, 5), "int32")
    x[:6, :4] = 7
    zarr.create_array(tmp_path, data=x, chunks=(3, 4, 2), fill_value=7, **LAYOUTS[layout])
    reader = open_reader(tmp_path)
    assert_reads(reader, x)
    assert reader.chunk[:: -1 if reader.transposed else 1] == (3, 4, 2)
    assert reader.transposed == (layout in ("column-major", "v2-fortran", "v2-delta"))
    ooc.verify(tmp_path)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "fill"), [("bool", True), ("uint64", 2**64 - 1), (">f2", np.nan), (">c8", complex(1, -np.inf))]
)
def test_types_and_fill_values(tmp_path, version, dtype, fill):
    x = sample((7,), dtype)
    array = zarr.create_array(tmp_path, shape=7, chunks=3, dtype=dtype, fill_value=fill, zarr_format=version)
    array[:3], x[3:] = x[:3], fill
    assert_reads(open_reader(tmp_path), x)


@pytest.mark.parametrize("layout", ["zstd", "crc", "v2"])
@pytest.mark.parametrize("shape", [(), (3, 0)])
def test_scalars_and_empty_arrays(tmp_path, shape, layout):
    zarr.create_array(tmp_path, data=sample(shape), **LAYOUTS[layout])
    assert_reads(open_reader(tmp_path), sample(shape))
    ooc.verify(tmp_path)


@pytest.mark.parametrize("nested", [False, True])
def test_bfloat16_from_tensorstore(tmp_path, nested):
    tensorstore = pytest.importorskip("tensorstore")
    x = sample((9, 7), ml_dtypes.bfloat16)
    pipeline = [{"name": "bytes"}, {"name": "zstd"}]
    for side in (2, 4) if nested else ():
        pipeline = [
            {"name": "sharding_indexed", "configuration": {"chunk_shape": [side] * 2, "codecs": pipeline}}
        ]
    metadata = {
        "codecs": pipeline,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [8, 4]}},
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}", "metadata": metadata}
    tensorstore.open(spec, create=True, dtype="bfloat16", shape=x.shape).result().write(x).result()
    assert_reads(open_reader(tmp_path), x)


def test_zstd_frames_without_a_size_or_several_of_them(tmp_path):
    x = sample((64,))
    zarr.create_array(tmp_path, data=x, chunks=(64,))
    chunk, encode = tmp_path / "c/0", numcodecs.Zstd().encode
    chunk.write_bytes(encode(x[:20]) + encode(x[20:]))
    assert_reads(open_reader(tmp_path), x)
    # A frame with no content size, holding one raw block (RFC 8878).
    chunk.write_bytes(b"\x28\xb5\x2f\xfd\x00\x00" + (x.nbytes << 3 | 1).to_bytes(3, "little") + x.tobytes())
    assert_reads(open_reader(tmp_path), x)
    for wrong in (x[:20], np.tile(x, 2)):
        chunk.write_bytes(encode(wrong))
        with pytest.raises(ooc.CorruptDataError):
            read_all(open_reader(tmp_path))


def test_groups_list_their_arrays(tmp_path):
    group = zarr.open_group(tmp_path)
    group["a"], group["deep/b"] = sample((3,)), sample((4,))
    group.create_array("names", shape=2, dtype=str)
    assert_reads(open_reader(tmp_path, key="/deep/b"), sample((4,)))
    assert_reads(open_reader(tmp_path / "deep"), sample((4,)))
    with pytest.raises(ValueError, match="key=: 'a', 'deep/b', 'names'"):
        open_reader(tmp_path)
    with pytest.raises(KeyError, match=r"'nope'.*'deep/b'"):
        open_reader(tmp_path, key="nope")
    with pytest.raises(TypeError, match="text"):
        open_reader(tmp_path, key="names")
    with pytest.raises(ValueError, match="single array"):
        open_reader(tmp_path / "a", key="a")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(("prefix", "layout"), [("", "raw-shards"), ("inner.zarr/", "v2")])
def test_zipped_stores(tmp_path, method, prefix, layout):
    x = sample((7, 6, 5))
    zarr.create_array(tmp_path / "a", data=x, chunks=(3, 4, 2), **LAYOUTS[layout])
    with zipfile.ZipFile(tmp_path / "a.dat", "w", method) as file:
        for path in (tmp_path / "a").rglob("*"):
            file.write(path, prefix + str(path.relative_to(tmp_path / "a")))
    assert_reads(open_reader(tmp_path / "a.dat"), x)


def test_a_shard_is_read_only_where_needed(tmp_path):
    x = sample((8, 8))
    write_own_store(tmp_path, x, (4, 4), shards=(8, 8))
    flip_bit(tmp_path / "c/0/0", 3)
    np.testing.assert_array_equal(read_box(open_reader(tmp_path), np.s_[4:8, 0:8]), x[4:])
    with pytest.raises(ooc.CorruptDataError, match=r"(?s)1 place.*Chunk \(0, 0\) of shard .*c/0/0"):
        ooc.verify(tmp_path)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "flipped": lambda path: flip_bit(path, 40),
    "flipped at the end": lambda path: flip_bit(path, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("options", [{}, {"compressors": [codecs.ZstdCodec()]}, {"shards": (4, 4)}])
def test_damage_is_named(tmp_path, damage, options):
    write_own_store(tmp_path, sample((7, 12)), (4, 4), **options)
    for key in ("c/0/1", "c/1/2"):
        DAMAGE[damage](tmp_path / key)
    for box in (np.s_[0:7, 0:12], np.s_[0:1, 4:5]):
        with pytest.raises(ooc.CorruptDataError, match="c/0/1"):
            read_box(open_reader(tmp_path), box)
    with pytest.raises(ooc.CorruptDataError, match=r"(?s)2 places.*c/0/1.*c/1/2"):
        ooc.verify(tmp_path)


def test_the_advice_for_a_deleted_chunk_works(tmp_path):
    write_own_store(tmp_path, np.ones(4), (2,))
    zarr.open_array(tmp_path)[:2] = 0
    with pytest.raises(ooc.CorruptDataError, match="fill values through zarr"):
        read_all(open_reader(tmp_path))
    del zarr.open_array(tmp_path).attrs["ooc"]
    assert_reads(open_reader(tmp_path), np.array([0.0, 0, 1, 1]))


def test_each_job_and_each_whole_read_checks_again(tmp_path):
    reader = open_reader(write_own_store(tmp_path, sample((8, 8)), (8, 8)))
    read_all(reader)
    flip_bit(tmp_path / "c/0/0", 200)
    with pytest.raises(ooc.CorruptDataError):
        read_all(reader)
    reader.check()
    with pytest.raises(ooc.CorruptDataError):
        read_box(reader, np.s_[0:1, 0:1])


def test_verify_finds_a_lost_member_of_a_saved_tree(tmp_path):
    tree = [{"array": "w"}, {"array": "b"}]
    zarr.create_group(tmp_path, attributes={"ooc": {"format": 1, "tree": tree}})
    write_own_store(tmp_path / "w", np.ones(4), (2,))
    with pytest.raises(ooc.CorruptDataError, match="/b' is missing"):
        ooc.verify(tmp_path)


@pytest.mark.parametrize("layout", ["v2-blosc", "v2-lz4", "v2-zlib", "v2-bz2", "zstd", "raw"])
def test_truncated_foreign_chunks(tmp_path, layout):
    noise = np.random.default_rng(0).integers(0, 256, 500, np.uint8)
    zarr.create_array(tmp_path, data=noise, chunks=(500,), **LAYOUTS[layout])
    chunk = tmp_path / ("0" if "v2" in layout else "c/0")
    data = chunk.read_bytes()
    for length in (0, 10, 300, len(data) - 1):
        chunk.write_bytes(data[:length])
        with pytest.raises(ooc.CorruptDataError):
            read_all(open_reader(tmp_path))


@pytest.mark.parametrize("compressors", [(), [codecs.ZstdCodec()], [codecs.GzipCodec(level=1)]])
def test_reading_allocates_no_more_than_declared(tmp_path, compressors):
    x = sample((512, 1024))
    reader = open_reader(write_own_store(tmp_path, x, (512, 512), compressors=compressors))
    assert reader.layout.indivisible == bool(compressors)
    assert compressors or reader.layout.workspace < x.nbytes // 32
    read_box(reader, np.s_[0:1, 0:1])
    out = np.empty((40, 50), x.dtype)
    tracemalloc.start()
    reader.read(np.s_[100:140, 600:650], out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(out, x[100:140, 600:650])
    assert peak <= reader.layout.workspace + out.nbytes + 50_000


def test_a_replaced_store_is_stale_not_damaged(tmp_path):
    path = write_own_store(tmp_path / "a", sample((8,)), (2,))
    reader = open_reader(path)
    zarr.open_array(path).attrs["note"] = "harmless"
    reader.check()
    write_own_store(path, sample((8,)), (4,))
    assert open_reader(path).token != reader.token
    for use in (reader.check, lambda: read_all(reader)):
        with pytest.raises(OSError, match="replaced") as caught:
            use()
        assert not isinstance(caught.value, ooc.CorruptDataError)
    zarr.create_group(tmp_path, attributes={"ooc": {"format": 1, "tree": {}}})
    with pytest.raises(OSError, match=r"state, loss = ooc\.save"):
        reader.check()
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError, match="deleted"):
        reader.check()


def test_the_fingerprint_follows_every_chunk(tmp_path):
    array = zarr.create_array(tmp_path, data=sample((4, 4)), chunks=(2, 2))
    before = open_reader(tmp_path).fingerprint()
    assert open_reader(tmp_path).fingerprint() == before
    array[3, 3] = 0
    assert open_reader(tmp_path).fingerprint() != before


def test_a_store_without_its_metadata_yet(tmp_path):
    write_own_store(tmp_path, sample((5,)), (2,))
    metadata = json.loads((tmp_path / "zarr.json").read_text())
    (tmp_path / "zarr.json").unlink()
    assert_reads(zarr_reader(tmp_path, metadata), sample((5,)))
    with pytest.raises(ValueError, match="not a Zarr store"):
        open_reader(tmp_path)


def grid(*sides):
    return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": sides}}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [10**15, 10**15]}, "beyond the limit"),
        ({"shape": [-1, 4]}, "malformed"),
        ({"shape": [4.5, 4]}, "malformed"),
        (grid(10**9, 10**9), "beyond the limit"),
        (grid(0, 1), "malformed"),
        (grid(2), "malformed"),
        ({"codecs": []}, "malformed"),
        ({"codecs": [{"name": "bytes"}, {"name": "unheard-of"}]}, "unheard-of"),
        ({"fill_value": {}}, "malformed"),
        ({"attributes": {"ooc": {"format": 2}}}, "newer ooc"),
    ],
)
def test_bad_metadata(tmp_path, change, message):
    zarr.create_array(tmp_path, shape=(4, 4), dtype="f4")
    file = tmp_path / "zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        open_reader(tmp_path)


@pytest.mark.parametrize("text", ["", "[]", '{"zarr_format": 3, "sha', "[" * 100_000], ids=len)
def test_metadata_that_is_not_json(tmp_path, text):
    (tmp_path / "zarr.json").write_text(text)
    with pytest.raises(ooc.CorruptDataError, match=r"zarr\.json"):
        open_reader(tmp_path)


def test_the_pickle_codec_is_never_run(tmp_path):
    zarr.create_array(tmp_path, shape=(4,), dtype="f4", zarr_format=2)
    file = tmp_path / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(ValueError, match="pickle"):
        open_reader(tmp_path)


@pytest.mark.parametrize(
    ("version", "change", "name"),
    [
        (3, {"codecs": [{"name": "bytes"}, {"name": "unheard-of"}]}, "unheard-of"),
        (3, {"codecs": [{"name": "bytes"}, {"name": "numcodecs.pcodec", "configuration": {}}]}, "pcodec"),
        (
            3,
            {"codecs": [{"name": "bytes"}, {"name": "blosc", "configuration": {"cname": "snappy"}}]},
            "snappy",
        ),
        (3, {"chunk_key_encoding": {"name": "fanout"}}, "fanout"),
        (2, {"compressor": {"id": "imagecodecs_jpegxl"}}, "jpegxl"),
        (2, {"filters": [{"id": "json2"}]}, "json2"),
    ],
)
def test_what_is_not_installed_is_named_and_not_called_damage(tmp_path, version, change, name):
    zarr.create_array(tmp_path, data=sample((4,)), zarr_format=version)
    file = tmp_path / ("zarr.json" if version == 3 else ".zarray")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    for use in (open_reader, ooc.verify):
        with pytest.raises(ValueError, match=name) as caught:
            use(tmp_path)
        assert not isinstance(caught.value, ooc.CorruptDataError)


@pytest.mark.parametrize("version", [2, 3])
def test_unsigned_as_xarray_stores_it(tmp_path, version):
    xarray = pytest.importorskip("xarray")
    x = np.array([1, 200, 250], "u1")
    extra = {"dimension_names": ["n"]} if version == 3 else {"fill_value": None}
    attributes = {"_Unsigned": "true", "_ARRAY_DIMENSIONS": ["n"]}
    group = zarr.open_group(tmp_path, zarr_format=version)
    array = group.create_array("v", data=x.view("i1"), chunks=(2,), attributes=attributes, **extra)
    assert_reads(open_reader(tmp_path), xarray.open_zarr(tmp_path, consolidated=False, chunks=None).v.values)
    assert open_reader(tmp_path).dtype == x.dtype
    np.testing.assert_array_equal(ooc.asarray(array).compute(), array[:], strict=True)


def test_an_unreadable_array_does_not_hide_damage_to_the_next(tmp_path):
    group = zarr.open_group(tmp_path)
    group["a"], group["b"] = sample((3,)), sample((4,))
    file = tmp_path / "a/zarr.json"
    file.write_text(file.read_text().replace("zstd", "unheard-of"))
    with pytest.raises(ValueError, match="unheard-of"):
        ooc.verify(tmp_path)
    (tmp_path / "b/c/0").write_bytes(b"")
    with pytest.raises(ooc.CorruptDataError, match="b/c/0"):
        ooc.verify(tmp_path)
