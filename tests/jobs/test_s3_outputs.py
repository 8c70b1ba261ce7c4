"""Storing to, and reading back from, a real S3 server on loopback."""

import json
import re
import threading
import time
import types
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.io.remote import Remote
from ooc.blocks.transactions import bucket_lease, locks
from tests.support import web_service
from tests.support.interrupting import MEMORY, X, ctrl_c_at_checkpoint, double, run

obstore = pytest.importorskip("obstore")

SMALL = X[:6, :4]
pauses = web_service.pauses


@pytest.mark.parametrize("values", [SMALL, SMALL[0, 0]], ids=["matrix", "scalar"])
def test_overwrites_of_its_own_source(values, bucket, tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    url, layout = f"{bucket.url}/a/x.zarr", {"chunks": 2, "shards": 4, "compressor": "zstd"}
    x = ooc.asarray(values).store(url, **layout)
    count = len(bucket.listing())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        x.store(url)
    for step in (1, 2):
        old, x = x, (x * 2).store(url, overwrite=True, **layout)
        copy = bucket.download(tmp_path / str(step)) / "a/x.zarr"
        theirs = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{copy}/"}).result().read().result()
        for found in (x.compute(), zarr.open_array(copy)[...], theirs):
            np.testing.assert_array_equal(found, values * 2**step)
        assert len(bucket.listing()) == count
        with pytest.raises(OSError, match=r"x\.zarr"):
            old.compute()


@pytest.mark.parametrize("failing", ["/1/0", "zarr.json"])
def test_a_failed_upload_leaves_the_previous_version(failing, bucket, service):
    url = f"{bucket.url}/x.zarr"

    def attempt(values):
        service.hook = lambda method, path: method == "PUT" and path.endswith(failing) and "403 Forbidden"
        with pytest.raises(PermissionError):
            ooc.asarray(values).store(url, chunks=(3, 4), overwrite=True)
        service.hook = None

    attempt(SMALL)
    assert "x.zarr/zarr.json" not in bucket.listing()
    ooc.asarray(SMALL).store(url)
    attempt(-SMALL)
    np.testing.assert_array_equal(ooc.open(url).compute(), SMALL)
    ooc.asarray(SMALL).store(url, overwrite=True)
    assert bucket.listing() == ["x.zarr/0/0", "x.zarr/zarr.json"]


def test_uploads_are_retried_and_metadata_goes_last(bucket, service):
    puts = []

    def fail_once(method, path):
        if method == "PUT":
            puts.append(path)
            return puts.count(path) == 1 and "503 Slow Down"

    service.hook = fail_once
    stored = ooc.asarray(SMALL).store(f"{bucket.url}/x.zarr", chunks=3)
    np.testing.assert_array_equal(stored.compute(), SMALL)
    assert puts[-1].endswith("zarr.json")
    assert len(puts) == 2 * len(set(puts))


def test_slow_requests_overlap(bucket, service):
    waiting, most, lock = [], {"GET": 0, "PUT": 0}, threading.Lock()
    overlapped = {method: threading.Event() for method in most}

    def delay(method, path):
        if "/c/" in path and method in most:
            with lock:
                waiting.append(path)
                most[method] = max(most[method], len(waiting))
                if len(waiting) > 1:
                    overlapped[method].set()
            overlapped[method].wait(10)
            with lock:
                waiting.remove(path)

    service.hook = delay
    stored = ooc.asarray(SMALL).store(f"{bucket.url}/x.zarr", chunks=(1, 4))
    np.testing.assert_array_equal(stored.compute(), SMALL)
    assert min(most.values()) > 1, most


@pytest.mark.parametrize("layout", [{}, {"shards": (6, 4), "compressor": "zstd"}], ids=["plain", "sharded"])
def test_failed_reads_are_retried_then_raised_and_never_fill(layout, bucket, service, tmp_path):
    url, faults = f"{bucket.url}/x.zarr", []
    ooc.asarray(SMALL).store(url, chunks=(3, 4), **layout)
    # Without ooc's attribute an absent chunk is legal, so a failure could pass for one.
    metadata = json.loads(Remote(f"{url}/zarr.json", bucket.options).get())
    bucket.put("x.zarr/zarr.json", json.dumps(metadata | {"attributes": {}}))
    quick = {"max_retries": 2, "backoff": {"init_backoff": timedelta(milliseconds=1)}}
    x = ooc.open(url, storage_options=bucket.options | {"retry_config": quick})
    service.hook = lambda method, path: path.endswith("c/0/0") and faults and faults.pop()

    faults[:] = ["503 Slow Down", "500 Internal Error"]
    np.testing.assert_array_equal(x.compute(), SMALL)
    assert not faults
    for status, error in [("503 Slow Down", OSError), ("403 Forbidden", PermissionError)]:
        faults[:] = [status] * 100
        with pytest.raises(error, match="c/0/0") as caught:
            x.store(tmp_path / "copy.zarr")
        assert not isinstance(caught.value, ooc.CorruptDataError | FileNotFoundError)
        assert not (tmp_path / "copy.zarr").exists()


@pytest.mark.parametrize("harmed", [False, True])
def test_resuming(harmed, bucket, tmp_path):
    url = f"{bucket.url}/y.zarr"
    with ctrl_c_at_checkpoint(lambda facts: facts["tasks"] > 1):
        run(double, url, chunks=(16, 48))
    if harmed:
        bucket.put("y.zarr/c/0/0", bytes(16 * 48 * 4 + 4))
    result, read = run(double, url, chunks=(16, 48))
    np.testing.assert_array_equal(result, X * 2)
    assert (read == X.size) == harmed
    assert list((tmp_path / "scratch").iterdir()) == []


def test_leases_of_other_writers(bucket):
    url, x = f"{bucket.url}/x.zarr", ooc.asarray(SMALL)
    elsewhere = {"host": "other-machine", "pid": 77, "renewed": time.time()}
    bucket.put("x.zarr/.ooc-writer", json.dumps(elsewhere))
    with pytest.raises(BlockingIOError, match="77 on other-machine"):
        x.store(url)
    for dead in (
        elsewhere | {"renewed": time.time() - 100},
        elsewhere | locks.this_process() | {"started": 0},
    ):
        bucket.put("x.zarr/.ooc-writer", json.dumps(dead))
        x.store(url, overwrite=True)
        assert len(bucket.listing()) == 2


def test_a_writer_that_lost_its_lease_cannot_commit(bucket, service):
    def take_over(method, path):
        if method == "PUT" and path.endswith("c/0/0"):
            Remote(f"{bucket.url}/x.zarr/.ooc-writer", bucket.options).put(b'{"id": "other", "pid": 5}')

    service.hook = take_over
    with pytest.raises(BlockingIOError):
        ooc.asarray(SMALL).store(f"{bucket.url}/x.zarr")
    assert "x.zarr/zarr.json" not in bucket.listing()


def test_refusals(bucket, service):
    keys = ["documents/2024/1", "file"]
    for key in keys:
        bucket.put(key, b"mine")
    for name in ("documents", "file"):
        with pytest.raises(FileExistsError):
            ooc.asarray(SMALL).store(f"{bucket.url}/{name}", overwrite=True)
    for url in (f"{bucket.url}/x.npy", f"{service.endpoint}/x.zarr"):
        with pytest.raises(ValueError, match=r"Only Zarr|only be read"), ooc.config(storage_options={}):
            ooc.asarray(SMALL).store(url, storage_options=bucket.options if url.startswith("s3") else None)
    assert bucket.listing() == keys


def test_saved_trees(bucket):
    url = f"{bucket.url}/t.zarr"
    tree = ooc.save(url, {"c": SMALL, "n": 1})
    for _ in range(2):
        tree = ooc.save(url, {name: x * 2 for name, x in tree.items()}, overwrite=True)
        assert len(bucket.listing()) == 5
    np.testing.assert_array_equal(ooc.load(url)["c"].compute(), SMALL * 4)


def test_spills_in_a_bucket(bucket, service, tmp_path):
    paths = []
    service.hook = lambda method, path: paths.append(path)
    y = ooc.cumsum(ooc.asarray(X), 0)[::-1].store(
        tmp_path / "y.zarr", memory=MEMORY, scratch=f"{bucket.url}/tmp"
    )
    np.testing.assert_allclose(y.compute(), np.cumsum(X, 0)[::-1], atol=1e-3)
    assert any("/tmp/.ooc-scratch-" in path for path in paths)
    assert bucket.listing() == []


def test_every_kind_of_request_outlasts_an_outage(bucket, service, pauses, caplog):
    url, began = f"{bucket.url}/x.zarr", {}
    ooc.asarray(SMALL).store(url)

    def fail_each_kind_for_a_while(method, path):
        kind = method, path.partition("x.zarr")[2]
        began[kind] = began.get(kind, 0) + 1
        # Eight attempts are more than a request gets if it is retried only briefly.
        return began[kind] <= 8 and "503 Slow Down"

    service.hook = fail_each_kind_for_a_while
    ooc.asarray(-SMALL).store(url, overwrite=True)
    service.hook = None
    assert {("PUT", "/.ooc-writer"), ("PUT", "/0/0"), ("GET", ""), ("POST", "")} <= began.keys()
    np.testing.assert_array_equal(ooc.open(url).compute(), -SMALL)
    assert bucket.listing() == ["x.zarr/0/0", "x.zarr/zarr.json"] and "Retrying" in caplog.text


def test_a_listing_carries_on_after_a_failed_page(bucket, service, pauses):
    keys, faults = [f"{n:04}" for n in range(1003)], ["500 Internal Error"]
    backend = pytest.importorskip("moto.s3.models").s3_backends["123456789012"]["aws"]
    for key in keys:
        backend.put_object(bucket.name, f"p/{key}", b"")
    service.hook = lambda *_: (
        "continuation" in service.current.environ["QUERY_STRING"] and faults and faults.pop()
    )
    assert [entry.key for entry in Remote(f"{bucket.url}/p", bucket.options).list()] == keys
    assert not faults


def test_a_job_that_an_outage_ended_can_run_again_at_once(bucket, service, pauses):
    url, down = f"{bucket.url}/x.zarr", []

    def go_down_at_the_chunk(method, path):
        down.extend([path] * path.endswith("c/0/0"))
        return down and "503 Slow Down"

    service.hook = go_down_at_the_chunk
    with pytest.raises(OSError, match="c/0/0"):
        ooc.asarray(SMALL).store(url)
    assert pauses.longest < 130
    service.hook = None
    np.testing.assert_array_equal(ooc.asarray(SMALL).store(url).compute(), SMALL)


def test_a_writer_that_returns_from_an_outage_spares_its_successors_chunks(
    bucket, service, pauses, monkeypatch
):
    def succeed_it(method, path):
        if method == "PUT" and path.endswith("c/0/0"):
            service.hook = None
            bucket.put("x.zarr/.ooc-writer", b'{"id": "other", "pid": 5}')
            bucket.put("x.zarr/c/0/0", b"theirs")
            monkeypatch.setattr(bucket_lease, "time", types.SimpleNamespace(time=lambda: time.time() + 70))
            return "503 Slow Down"

    service.hook = succeed_it
    with pytest.raises(BlockingIOError):
        ooc.asarray(SMALL).store(f"{bucket.url}/x.zarr")
    assert Remote(f"{bucket.url}/x.zarr/c/0/0", bucket.options).get() == b"theirs"


@pytest.mark.parametrize("status", ["501 Not Implemented", "400 Bad Request"])
def test_a_service_without_conditional_put_or_bulk_delete(status, bucket, service):
    url = f"{bucket.url}/x.zarr"
    service.hook = lambda method, _: (
        (method == "POST" or "HTTP_IF_NONE_MATCH" in service.current.environ) and status
    )
    for values in (SMALL, -SMALL):
        with pytest.warns(RuntimeWarning, match="second writer.*unnoticed"):
            stored = ooc.asarray(values).store(url, overwrite=True)
    np.testing.assert_array_equal(stored.compute(), -SMALL)
    assert bucket.listing() == ["x.zarr/0/0", "x.zarr/zarr.json"]
    bucket.put("x.zarr/.ooc-writer", json.dumps({"host": "other-machine", "pid": 77, "renewed": time.time()}))
    with pytest.raises(BlockingIOError, match="77 on other-machine"):
        ooc.asarray(SMALL).store(url, overwrite=True)


def test_credentials_that_refresh(bucket, service):
    credentials = pytest.importorskip("botocore.credentials")
    session = pytest.importorskip("botocore.session").Session()
    expiry, tokens = (datetime.now(UTC) + timedelta(hours=1)).isoformat(), set()
    fresh = {"access_key": "dummy", "secret_key": "dummy", "token": "fresh", "expiry_time": expiry}
    session._credentials = credentials.RefreshableCredentials.create_from_metadata(fresh, fresh.copy, "test")
    provider = pytest.importorskip("obstore.auth.boto3").Boto3CredentialProvider(session)
    url = f"{bucket.url}/y.zarr"
    service.hook = lambda *_: tokens.add(service.current.environ.get("HTTP_X_AMZ_SECURITY_TOKEN"))
    with ooc.config(storage_options={"endpoint_url": service.endpoint, "credential_provider": provider}):
        with ctrl_c_at_checkpoint(lambda facts: facts["tasks"] > 1):
            run(double, url, chunks=(16, 48))
        result, read = run(double, url, chunks=(16, 48))
        stored = ooc.open(url)
    np.testing.assert_array_equal(result, X * 2)
    assert read < X.size and tokens == {"fresh"}
    distributed = pytest.importorskip("distributed")
    loopback = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with (
        distributed.LocalCluster(
            n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", **loopback
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        pytest.raises(TypeError, match="this process only"),
    ):
        stored.sum().compute(executor=client, memory="1MB")


def test_a_failed_part_of_a_large_upload_is_sent_again_alone(bucket, service):
    data, parts = np.random.default_rng(0).bytes(6 * 2**20), []

    def fail_the_second_part_once(method, path):
        parts.extend(re.findall(r"partNumber=(\d+)", query := service.current.environ["QUERY_STRING"]))
        return "partNumber=2" in query and parts.count("2") == 1 and "503 Slow Down"

    service.hook = fail_the_second_part_once
    Remote(f"{bucket.url}/x", bucket.options).put(data)
    assert sorted(parts) == ["1", "2", "2"]
    assert bucket.client.get_object(Bucket=bucket.name, Key="x")["Body"].read() == data


def test_verify_takes_its_credentials_from_config(bucket):
    url = f"{bucket.url}/x.zarr"
    ooc.asarray(SMALL).store(url)
    bucket.put("x.zarr/c/0/0", bytes(SMALL.nbytes + 4))
    with pytest.raises(ooc.CorruptDataError):
        ooc.verify(url)
