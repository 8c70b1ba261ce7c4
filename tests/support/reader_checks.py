"""Compare readers with NumPy, and write stores in ooc's format with other tools."""

import pickle
import uuid

import numpy as np
import zarr

from ooc.blocks.boxes import box_shape, whole_box


def sample(shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    values = rng.uniform(1, 100, shape)
    kind = np.dtype(dtype).kind
    return np.asarray(values > 50 if kind == "b" else values * (1 + 2j) if kind == "c" else values).astype(
        dtype
    )


def read_box(reader, box):
    out = np.empty(box_shape(box), reader.dtype)
    if out.size:
        reader.read(box, out)
    return out


def read_all(reader):
    out = read_box(reader, whole_box(reader.shape))
    return out.T if reader.transposed else out


def assert_reads(reader, expected, boxes=8):
    """The whole array and random boxes are right, in strided destinations too, and after pickling."""
    assert reader.dtype == expected.dtype.newbyteorder("=")
    reader.check()
    np.testing.assert_array_equal(read_all(reader), expected.astype(reader.dtype), strict=True)
    stored = expected.T if reader.transposed else expected
    rng = np.random.default_rng(1)
    for number in range(boxes if expected.size else 0):
        starts = [int(rng.integers(size)) for size in reader.shape]
        box = tuple(slice(a, int(rng.integers(a, n)) + 1) for a, n in zip(starts, reader.shape, strict=True))
        step = 1 + number // 2 % 2
        canvas = np.zeros([side * step + 2 for side in box_shape(box)], reader.dtype, "CCF"[number % 3])
        out = canvas[(*(slice(1, -1, step) for _ in box), ...)]
        reader.read(box, out)
        np.testing.assert_array_equal(out, stored[box])
        out[...] = 0
        assert not canvas.any()
    np.testing.assert_array_equal(read_all(pickle.loads(pickle.dumps(reader))), expected)


def write_own_store(path, values, chunks, *, shards=None, compressors=(), **facts):
    array = zarr.create_array(
        path,
        shape=values.shape,
        dtype=values.dtype,
        chunks=chunks,
        shards=shards,
        compressors=[*compressors, zarr.codecs.Crc32cCodec()],
        attributes={"ooc": {"format": 1, "id": uuid.uuid4().hex, "complete": True, **facts}},
        overwrite=True,
    )
    array.with_config({"write_empty_chunks": True})[...] = values
    return path


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def write_plain_bed(folder, genotypes, mode=1):
    rows = genotypes.T if mode else genotypes
    codes = np.pad(np.choose(rows + 1, [1, 3, 2, 0]), [(0, 0), (0, -rows.shape[1] % 4)])
    packed = (codes.reshape(len(rows), -1, 4) << [0, 2, 4, 6]).sum(2).astype(np.uint8)
    (folder / "g.bed").write_bytes(bytes([0x6C, 0x1B, mode]) + packed.tobytes())
    (folder / "g.fam").write_text("".join(f"f s{i} 0 0 0 -9\n" for i in range(genotypes.shape[0])))
    (folder / "g.bim").write_text("".join(f"1\tv{i}\t0\t{i}\tA\tC\n" for i in range(genotypes.shape[1])))
    return folder / "g.bed"
