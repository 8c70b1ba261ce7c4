"""A real S3 server on loopback, and a bucket on it for each test."""

import threading
import uuid

import pytest

import ooc


class Service:
    """moto, behind a hook that sees each request and may answer it with an error.

    The hook takes the method and the path. `current.environ` has the rest of its request.
    """

    def __init__(self):
        moto = pytest.importorskip("moto.moto_server.werkzeug_app")
        self.app, self.hook = moto.create_backend_app("s3"), None
        self.current = threading.local()

    def __call__(self, environ, start_response):
        self.current.environ = environ
        if self.hook and (status := self.hook(environ["REQUEST_METHOD"], environ["PATH_INFO"])):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(status, [("Content-Length", "0")])
            return []
        return self.app(environ, start_response)


@pytest.fixture(scope="module")
def service():
    pytest.importorskip("obstore")
    service = Service()
    server = pytest.importorskip("werkzeug.serving").make_server("127.0.0.1", 0, service, threaded=True)
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    service.endpoint = f"http://127.0.0.1:{server.server_port}"
    yield service
    server.shutdown()
    thread.join()


class Bucket:
    def __init__(self, endpoint):
        self.name, self.endpoint = f"b{uuid.uuid4().hex}", endpoint
        self.url = f"s3://{self.name}"
        self.client = pytest.importorskip("boto3").client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="dummy", aws_secret_access_key="dummy"
        )
        self.client.create_bucket(Bucket=self.name)

    def listing(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def put(self, key, body):
        self.client.put_object(Bucket=self.name, Key=key, Body=body)

    def download(self, folder):
        for key in self.listing():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.client.get_object(Bucket=self.name, Key=key)["Body"].read())
        return folder


@pytest.fixture
def bucket(service, tmp_path):
    service.hook = None
    bucket = Bucket(service.endpoint)
    bucket.options = {
        "endpoint_url": service.endpoint,
        "key": "dummy",
        "secret": "dummy",
        "region": "us-east-1",
    }
    with ooc.config(storage_options=bucket.options, scratch=tmp_path / "scratch"):
        yield bucket
