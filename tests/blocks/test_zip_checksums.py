"""A zip member that is read in full is held to its CRC, in whatever order its bytes are read."""

import errno
import pickle
import zipfile
import zlib

import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.io import zip as zip_module
from ooc.blocks.io.blobs import LocalBlob
from ooc.blocks.io.running_crc import RunningCrc
from ooc.blocks.opening import open_reader
from tests.support.reader_checks import flip_bit, read_all, read_box, sample

X = sample((40, 3000))


@pytest.mark.parametrize("seed", range(6))
def test_pieces_in_any_order_give_zlibs_crc(seed):
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 256, 5000, np.uint8)
    running, found = RunningCrc(len(data)), None
    while found is None:
        start = max(int(rng.integers(-50, len(data))), 0)
        piece = data[start : start + rng.integers(1, 300)]
        found = running.add(
            start, piece, lambda at, count: data[at : at + count].tobytes(), 3 + 99 * (seed % 2)
        )
    assert found == zlib.crc32(data)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("job", [lambda x: x.max(), lambda x: x.max(0), lambda x: x[::-1].T.max(1)])
def test_a_job_of_many_tiles_meets_the_flipped_bit(tmp_path, save, job):
    save(path := tmp_path / "a.npz", X)
    np.testing.assert_array_equal(job(ooc.open(path)).compute(memory="300kB"), job(X))
    flip_bit(path, 200_000)
    x = ooc.open(path)
    for _ in range(2):
        with pytest.raises(ooc.CorruptDataError, match=r"arr_0\.npy"):
            job(x).compute(memory="300kB")


@pytest.mark.parametrize("most_runs", [8, 100])
def test_columns_are_read_once_unless_they_are_too_scattered(tmp_path, monkeypatch, most_runs):
    monkeypatch.setattr(zip_module, "_MOST_RUNS", most_runs)
    np.savez(path := tmp_path / "a.npz", X)
    flip_bit(path, 200_000)
    reader, again = pickle.loads(pickle.dumps(open_reader(path))), []
    read = zip_module._StoredBlob._read_again
    monkeypatch.setattr(
        zip_module._StoredBlob, "_read_again", lambda *args: again.append(args[2]) or read(*args)
    )
    for start in (1000, 2000):
        read_box(reader, np.s_[0:40, start : start + 1000])
    with pytest.raises(ooc.CorruptDataError, match="checksum"):
        for _ in range(2):
            read_box(reader, np.s_[0:40, 0:1000])
    assert sum(again) == 128 + X.nbytes * (most_runs < len(X))


def test_a_small_member_opens_and_a_shrunken_shape_does_not(tmp_path):
    np.savez(path := tmp_path / "a.npz", X[:7, :5])
    data = path.read_bytes()
    flip_bit(path, 250)
    reader = open_reader(path)
    with pytest.raises(ooc.CorruptDataError, match="checksum"):
        read_all(reader)
    path.write_bytes(data.replace(b"(7, 5)", b"(5, 5)"))
    with pytest.raises(ooc.CorruptDataError, match="checksum"):
        open_reader(path)


def test_shards_without_checksums_of_their_own(tmp_path):
    with zarr.storage.ZipStore(path := tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=X[:8], chunks=(4, 1000), shards=(8, 3000), compressors=None)
    np.testing.assert_array_equal(read_all(open_reader(path)), X[:8])
    with zipfile.ZipFile(path) as file:
        flip_bit(path, file.getinfo("c/0/0").header_offset + 500)
    for use in (lambda: read_all(open_reader(path)), lambda: ooc.verify(path)):
        with pytest.raises(ooc.CorruptDataError, match="c/0/0"):
            use()


def test_a_failing_disk_is_not_a_malformed_zip(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "a.npz", X)
    read_some = LocalBlob.read_some

    def failing(blob, offset, out):
        if offset:
            raise OSError(errno.EIO, "Input/output error")
        return read_some(blob, offset, out)

    monkeypatch.setattr(LocalBlob, "read_some", failing)
    with pytest.raises(OSError, match="Input/output") as caught:
        open_reader(path)
    assert not isinstance(caught.value, ooc.CorruptDataError)
