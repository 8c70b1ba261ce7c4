"""Inputs behind URLs, from an S3 server and an HTTP server on loopback."""

import functools
import http.server
import threading
import urllib.request
from datetime import timedelta

import h5py
import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.io.remote import Remote, is_url
from ooc.blocks.opening import open_reader
from tests.support.reader_checks import assert_reads, read_all, read_box, sample, write_own_store

pytest.importorskip("obstore")
X = sample((9, 8))
QUICK = {"retry_config": {"max_retries": 2, "backoff": {"init_backoff": timedelta(milliseconds=1)}}}


@pytest.fixture(scope="module")
def options():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/inputs", method="PUT")).close()
    yield {"key": "test", "secret": "test", "client_kwargs": {"endpoint_url": endpoint}}
    server.stop()


def upload(folder, options):
    root = Remote(f"s3://inputs/{folder.name}", options)
    for path in folder.rglob("*"):
        if path.is_file():
            root.child(str(path.relative_to(folder))).put(path.read_bytes())
    return root


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves whole files only, as `python -m http.server` does, after any injected fault."""

    def do_GET(self):
        if "/c/" in self.path and self.server.barrier:
            self.server.barrier.wait(20)
        fault = self.server.faults.pop() if "/c/" in self.path and self.server.faults else None
        if fault == "cut":
            self.send_response(200)
            self.send_header("Content-Length", str(X.nbytes))
            self.end_headers()
            self.wfile.write(b"abc")
        elif fault:
            self.send_error(fault)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    server.faults, server.barrier, server.url = [], None, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_urls():
    assert is_url("s3://a/b") and not is_url("a/b") and not is_url("file:///a")
    with pytest.raises(ValueError, match="s3://bucket"):
        open_reader("unknown://127.0.0.1/b")


def test_the_handle(options):
    root = Remote("s3://inputs/handle", options)
    file = root.child("a b/c")
    file.put(np.arange(10, dtype=np.uint8))
    root.child("empty").put(b"")
    assert (file.get(2, 4), file.get(8, 99), file.get(50, 60)) == (b"\2\3", b"\x08\x09", b"")
    assert root.child("empty").get(0, 5) == b""
    assert [entry[:2] for entry in root.list()] == [("a b/c", 10), ("empty", 0)]
    with pytest.raises(FileExistsError):
        file.put(b"x", exclusive=True)
    root.delete(["a b/c", "never there"])
    with pytest.raises(FileNotFoundError):
        file.get()


def test_formats_on_s3(tmp_path, options):
    np.save(tmp_path / "a.npy", X)
    np.savez_compressed(tmp_path / "a.npz", X)
    with h5py.File(tmp_path / "hdf", "w") as file:
        file.create_dataset("x", data=X, compression="gzip")
    zarr.create_array(tmp_path / "group", name="x", data=X, chunks=(5, 4), zarr_format=2)
    write_own_store(tmp_path / "shards", X, (5, 4), shards=(10, 4))
    url = upload(tmp_path, options).url
    for name in ("a.npy", "a.npz", "hdf", "group", "shards"):
        reader = open_reader(f"{url}/{name}", storage_options=options)
        assert reader.layout.latency and reader.fingerprint()
        assert_reads(reader, X, boxes=1)
    with pytest.raises(FileNotFoundError, match="nothing"):
        open_reader(f"{url}/nothing", storage_options=options)


def test_distant_rows_on_s3(tmp_path, options):
    x = sample((3, 300_000))
    np.save(tmp_path / "a.npy", x)
    reader = open_reader(upload(tmp_path, options).child("a.npy").url, storage_options=options)
    np.testing.assert_array_equal(read_box(reader, np.s_[0:3, 5:9]), x[:, 5:9])


def test_damage_and_replacement_on_s3(tmp_path, options):
    root = upload(write_own_store(tmp_path, X, (5, 8)), options)
    reader = open_reader(root.url, storage_options=options)
    before = reader.fingerprint()
    root.child("c/0/0").delete()
    root.child("c/1/0").put(b"")
    assert reader.fingerprint() != before
    with pytest.raises(ooc.CorruptDataError, match=r"(?s)c/0/0.*c/1/0"):
        ooc.verify(root.url, storage_options=options)
    upload(write_own_store(tmp_path, X, (5, 8)), options)
    with pytest.raises(OSError, match="replaced"):
        reader.check()


def test_a_server_without_ranges_or_listings(tmp_path, web):
    np.save(tmp_path / "a b.npy", X)
    assert_reads(open_reader(f"{web.url}/a%20b.npy?signature=1"), X)
    x = np.where(np.arange(8) < 4, 0, X)
    zarr.create_array(tmp_path / "g", name="x", data=x, chunks=(9, 4))
    assert_reads(open_reader(f"{web.url}/g", key="x"), x, boxes=2)
    with pytest.raises(ValueError, match="key="):
        open_reader(f"{web.url}/g")


def test_failures_are_retried_then_raised_and_never_fill(tmp_path, web):
    zarr.create_array(tmp_path, data=X, compressors=None)
    reader = open_reader(web.url, storage_options=QUICK)
    for faults in ([503, 500], ["cut"] * 2):
        web.faults = faults
        np.testing.assert_array_equal(read_all(reader), X)
        assert not web.faults
    for fault, error in [(503, OSError), ("cut", OSError), (403, PermissionError)]:
        web.faults = [fault] * 100
        with pytest.raises(error, match="c/0/0") as caught:
            read_all(reader)
        assert not isinstance(caught.value, ooc.CorruptDataError | FileNotFoundError)


def test_chunks_are_requested_together(tmp_path, web):
    zarr.create_array(tmp_path, data=X, chunks=(3, 8), compressors=None)
    web.barrier = threading.Barrier(3)
    np.testing.assert_array_equal(read_all(open_reader(web.url, storage_options=QUICK)), X)
