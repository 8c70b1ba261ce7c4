"""Reading from servers as they are: odd HTTP, signed URLs, no listings, and outages."""

import gzip
import pickle
import signal
import socket
import threading
import traceback
import zlib

import h5py
import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.io import retries
from ooc.blocks.io.places import place_of
from ooc.blocks.io.remote import Remote
from ooc.blocks.opening import open_reader
from tests.support import web_service
from tests.support.reader_checks import assert_reads, flip_bit, read_all, sample, write_own_store
from tests.support.web_service import s3_error, serving

site, pauses = web_service.site, web_service.pauses
X = sample((9, 8))
SIGNED = "X-Amz-Credential=a%2Fb&X-Amz-Signature=hush"


def address(site, scheme, name):
    """The URL and options for `name` in the folder "b"."""
    if scheme == "http":
        return f"{site.url}/b/{name}", None
    return f"{scheme}://b/{name}", {"endpoint_url": site.url, "anon": True}


def reader_of(site, scheme, name, **arguments):
    url, options = address(site, scheme, name)
    return open_reader(url, storage_options=options, **arguments)


def shown(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("scheme", "habits"),
    [
        ("http", ["stored gzip"]),
        ("http", ["stored gzip", "no ranges", "no length"]),
        ("http", ["gzip on the fly", "chunked"]),
        ("http", ["no ranges", "no length", "no etag"]),
        ("http", ["no ranges", "chunked", "weak etag"]),
        ("http", ["no length"]),
        ("http", ["short ranges"]),
        ("http", ["no total"]),
        ("s3", ["stored gzip"]),
        ("s3", ["no ranges"]),
        ("gs", ["stored gzip"]),
    ],
    ids=str,
)
def test_http_as_servers_speak_it(scheme, habits, site):
    folder, site.habits = site.folder / "b", habits
    np.save(folder / "a.npy", X)
    X.tofile(folder / "raw")
    (folder / "empty").touch()
    write_own_store(folder / "shards", X, (5, 4), shards=(10, 4))
    zarr.create_array(folder / "v2", data=X, chunks=(9, 4), zarr_format=2)
    for name in ("a.npy", "shards", "v2"):
        assert_reads(reader_of(site, scheme, name), X, boxes=1)
    np.testing.assert_array_equal(read_all(reader_of(site, scheme, "raw", dtype=X.dtype)), X.ravel())
    raw, empty = (Remote(*address(site, scheme, name)) for name in ("raw", "empty"))
    assert raw.get(X.nbytes - 3, X.nbytes + 5) == X.tobytes()[-3:]
    assert raw.get(X.nbytes + 1, X.nbytes + 5) == empty.get(0, 5) == empty.get() == b""


def test_compressed_bodies_sound_and_damaged(site):
    data, remote = bytes(2**20) + X.tobytes(), Remote(f"{site.url}/x")
    packed = gzip.compress(data)

    def get(encoding, body):
        site.hook = lambda path: (200, {"Content-Encoding": encoding}, body)
        return remote.get()

    assert get("deflate", zlib.compress(data)) == get("aws-chunked", data) == data
    assert get("gzip", packed + packed) == data + data
    for body in (packed[:-9], packed[:-8] + bytes(4) + packed[-4:]):
        with pytest.raises(ooc.CorruptDataError, match="/x'"):
            get("gzip", body)
    with pytest.raises(OSError, match="Content-Encoding: br") as caught:
        get("br", data)
    assert not isinstance(caught.value, ooc.CorruptDataError)


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_gzip_chunks_that_are_labelled_as_gzip(scheme, site):
    zarr.create_array(site.folder / "b/x", data=X, compressors=zarr.codecs.GzipCodec())
    reader, chunk = reader_of(site, scheme, "x"), (site.folder / "b/x/c/0/0").read_bytes()

    def read(body):
        site.hook = lambda path: (200, {"Content-Encoding": "gzip"}, body) if "/c/" in path else None
        return read_all(reader)

    for body in (chunk, gzip.compress(chunk)):
        np.testing.assert_array_equal(read(body), X)
    with pytest.raises(ooc.CorruptDataError, match="c/0/0"):
        read(gzip.compress(chunk[:-9]))


@pytest.mark.parametrize("absent", [403, 404])
def test_a_saved_tree_needs_no_listing(absent, site):
    ooc.save(site.folder / "tree", {"a": X, "b": [-X]})
    site.absent = absent
    ooc.verify(f"{site.url}/tree")
    flip_bit(site.folder / "tree/b.0/c/0/0", 5)
    with pytest.raises(ooc.CorruptDataError, match=r"b\.0/c/0/0"):
        ooc.verify(f"{site.url}/tree")
    (site.folder / "tree/a/zarr.json").unlink()
    with pytest.raises(ooc.CorruptDataError, match=r"'a' in .* is missing"):
        ooc.verify(f"{site.url}/tree")


def test_a_login_page_is_neither_values_nor_damage(site):
    zarr.create_array(site.folder / "x", data=X, compressors=None)
    reader, page = open_reader(f"{site.url}/x"), b"<!DOCTYPE html>".ljust(X.nbytes)
    site.hook = lambda path: (200, {"Content-Type": "text/html"}, page) if "/c/" in path else None
    with pytest.raises(OSError, match="web page") as caught:
        read_all(reader)
    assert not isinstance(caught.value, ooc.CorruptDataError)
    site.hook = lambda path: (200, {"Content-Type": "text/html"}, X.tobytes()) if "/c/" in path else None
    np.testing.assert_array_equal(read_all(reader), X)


def test_escapes_reach_the_server_as_written(site):
    (site.folder / "b/d").mkdir()
    zarr.create_array(site.folder / "b/d/é +%", name="a b%20", data=X)
    path = "/b/d%2F%C3%A9%20%2B%25"
    assert_reads(open_reader(site.url + path, key="a b%20"), X, boxes=1)
    assert all(asked.startswith(path + "/") for asked, _ in site.requests)
    assert not Remote(f"{site.url}/b/d%2Fx.bed").parent().child("x.fam").exists()
    assert site.requests[-1][0] == "/b/d%2Fx.fam"
    # In s3:// a key is not escaped, so this one has a per cent sign.
    np.save(site.folder / "b/d%2Fx.npy", X)
    assert_reads(reader_of(site, "s3", "d%2Fx.npy"), X, boxes=1)


@pytest.mark.parametrize(("habit", "resumes"), [("", True), ("weak etag", False), ("no etag", False)])
def test_only_a_reliable_version_resumes(habit, resumes, site):
    site.habits = [habit]
    np.save(site.folder / "a.npy", X)
    reader = open_reader(f"{site.url}/a.npy")
    assert (reader.fingerprint() is not None) == resumes
    np.save(site.folder / "a.npy", X[1:] if habit == "no etag" else X[::-1])
    with pytest.raises(OSError, match="stale"):
        reader.check()


def test_a_query_may_choose_the_object_and_a_signature_does_not(site):
    def serve(path):
        return 200, {"ETag": '"same"'}, (X if "id=1" in path else X + 1).tobytes()

    site.hook = serve
    a, b = (ooc.open(f"{site.url}/get?id={n}", dtype=X.dtype) for n in (1, 2))
    np.testing.assert_array_equal((b - a).compute(), ((X + 1) - X).ravel())
    first, again, other = (
        place_of(f"{site.url}/get?{query}").fingerprint(0)
        for query in (f"id=1&{SIGNED}", f"id=1&{SIGNED}2", f"id=2&{SIGNED}")
    )
    assert first == again != other


@pytest.mark.parametrize("refusal", [403, s3_error(403, "SignatureDoesNotMatch"), 400], ids=str)
@pytest.mark.parametrize("name", ["a.npy", "hdf"])
def test_signed_urls(name, refusal, site):
    np.save(site.folder / "a.npy", X)
    with h5py.File(site.folder / "hdf", "w") as file:
        file["x"] = X
    site.hook = lambda path: None if path == f"/{name}?{SIGNED}" else refusal
    url = f"{site.url}/{name}?{SIGNED}"
    reader = open_reader(url)
    assert_reads(pickle.loads(pickle.dumps(reader)), X, boxes=1)
    site.hook = lambda path: refusal
    for expired in (reader.check, lambda: open_reader(url)):
        with pytest.raises(PermissionError, match="limited time") as caught:
            expired()
        assert "hush" not in shown(caught)


def test_a_redirect_to_a_signed_url_carries_no_login_and_shows_no_secret(site, pauses):
    np.save(site.folder / "a.npy", X)
    with serving(site.folder) as front:
        front.hook = lambda path: (302, {"Location": f"{site.url}/a.npy?{SIGNED}"}, b"")
        x = ooc.open(front.url.replace("//", "//me:hush@") + "/x.npy?token=hush")
        np.testing.assert_array_equal(x.compute(), X)
        assert "hush" not in f"{x!r} {ooc.explain(x.sum())}"
        assert {headers["Authorization"] for _, headers in front.requests} == {"Basic bWU6aHVzaA=="}
        assert {(path, headers["Authorization"]) for path, headers in site.requests} == {
            (f"/a.npy?{SIGNED}", None)
        }
        site.hook = lambda path: "drop"
        with pytest.raises(OSError, match=r"x\.npy") as caught:
            x.compute()
        assert "hush" not in shown(caught)
        front.hook = lambda path: (302, {"Location": path}, b"")
        with pytest.raises(OSError, match="redirects"):
            x.compute()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_without_listings_absence_is_a_refusal_and_never_fill(scheme, version, site):
    site.absent, folder = 403, site.folder / "b/g"
    zarr.create_array(folder, name="x", data=X, chunks=(9, 4), zarr_format=version)
    zarr.consolidate_metadata(folder)
    (folder / ".zattrs").unlink(missing_ok=True)
    assert_reads(reader_of(site, scheme, "g"), X, boxes=1)
    reader = reader_of(site, scheme, "g/x")
    assert reader.fingerprint() is None
    (folder / "x" / ("0.1" if version == 2 else "c/0/1")).unlink()
    with pytest.raises(PermissionError, match="listing is not allowed") as caught:
        read_all(reader)
    assert not isinstance(caught.value, FileNotFoundError)
    with pytest.raises(PermissionError):
        reader_of(site, scheme, "nothing")
    site.hook = lambda path: 403
    with pytest.raises(PermissionError):
        reader.check()


def test_a_store_without_listings_is_stored_locally(site, tmp_path):
    site.absent = 403
    zarr.create_array(site.folder / "b/x", data=X, chunks=(3, 4), zarr_format=2)
    ooc.open("s3://b/x", storage_options=site.options).store(tmp_path / "copy", memory="4kB")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "copy")[...], X)


@pytest.mark.parametrize("fault", [503, 429, 500, "drop", "cut"])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_an_outage_of_a_minute_passes_with_a_warning(scheme, fault, site, pauses, caplog):
    zarr.create_array(site.folder / "b/x", data=sample((900, 800)), chunks=(900, 800), compressors=None)
    reader = reader_of(site, scheme, "x")
    # Without ranges, each cut body ends at the same byte, so the read gets no further.
    site.habits = ["no ranges"] if fault == "cut" else []
    site.hook = lambda path: fault if pauses.longest < 65 else None
    np.testing.assert_array_equal(read_all(reader), sample((900, 800)))
    assert pauses.longest >= 65
    assert 1 <= len(caplog.messages) <= 3 and "c/0/0" in caplog.messages[0]


@pytest.mark.parametrize(
    "habits", [[], ["no length", "no ranges"], ["chunked"], ["stored gzip", "no length"]]
)
def test_a_cut_body_is_neither_damage_nor_the_end(habits, site, pauses):
    X.tofile(site.folder / "raw")
    site.habits, remote = habits, Remote(f"{site.url}/raw")
    for request, expected in [
        (lambda: remote.head().size, X.nbytes),
        (lambda: remote.get(0, 999), X.tobytes()),
    ]:
        site.hook = lambda path, faults=["cut"]: faults and faults.pop()
        assert request() == expected


def test_a_retry_never_joins_two_versions(site, pauses):
    (site.folder / "x").write_bytes(b"a" * 2**20)

    def cut_then_replace(path):
        if len(site.requests) == 1:
            return "cut"
        (site.folder / "x").write_bytes(b"b" * 2**20)
        return None

    site.hook = cut_then_replace
    assert Remote(f"{site.url}/x").get(0, 2**20) == b"b" * 2**20


def test_a_lasting_outage_is_waited_for_once(site, pauses):
    zarr.create_array(site.folder / "x", data=X)
    reader = open_reader(f"{site.url}/x")
    site.hook = lambda path: (503, {"Retry-After": "20"}, b"")
    before = len(site.requests)
    with pytest.raises(OSError, match="503"):
        read_all(reader)
    assert 120 <= pauses.longest < 125 and len(site.requests) - before < 12


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_refused_connection_is_an_outage_only_if_the_server_has_answered(scheme, site, pauses):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        remote = Remote(*address(site, scheme, "x"))
        with pytest.raises(OSError, match=r"refused.*Check the address"):
            remote.head()
        assert pauses.longest < 2
        retries._has_answered(remote._retrier._server).set()
        with pytest.raises(OSError, match="server is back"):
            remote.head()
        assert pauses.longest > 60


@pytest.mark.parametrize("refusal", [s3_error(403, "InvalidAccessKeyId"), s3_error(400, "ExpiredToken")])
def test_wrong_credentials_fail_at_once(refusal, site, pauses):
    site.hook = lambda path: refusal
    with pytest.raises(PermissionError, match=r"InvalidAccessKeyId|ExpiredToken") as caught:
        open_reader("s3://b/x.zarr", storage_options=site.options)
    assert pauses.longest == 0 and "hush" not in shown(caught)


def test_ctrl_c_ends_the_retries_of_every_thread(site, pauses, monkeypatch):
    zarr.create_array(site.folder / "x", data=X, chunks=(3, 8))
    x, pressed, ending = ooc.open(f"{site.url}/x"), threading.Lock(), retries._job_is_ending

    def sleep(seconds):
        if pauses.now() > 5:
            if pressed.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            # The stand-in clock would otherwise outrun the main thread.
            for _ in range(1000):
                if not ending(""):
                    threading.Event().wait(0.01)
        pauses.sleep(seconds)

    monkeypatch.setattr(retries, "sleep", sleep)
    site.hook = lambda path: 503 if "/c/" in path else None
    with pytest.raises(KeyboardInterrupt):
        (x + 1).compute()
    assert 5 < pauses.longest < 10
