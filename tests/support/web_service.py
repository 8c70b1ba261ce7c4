"""A web server on loopback with the habits of real ones, and a clock that lets retries pass at once.

It serves a folder. With the first part of a path taken as a bucket, it is also a read-only S3 or GCS.
"""

import gzip
import http.server
import re
import threading
import zlib
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import pytest

from ooc.blocks.io import retries


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers))
        fault = server.hook(self.path)
        file = server.folder / unquote(self.path.partition("?")[0]).lstrip("/")
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, tuple):
            self.answer(*fault)
        elif isinstance(fault, int):
            self.answer(fault, {}, b"")
        elif file.is_file():
            self.send_file(file.read_bytes(), cut=fault == "cut")
        else:
            self.answer(server.absent, {}, b"")

    def send_file(self, body, cut):
        habits, status = self.server.habits, 200
        headers = {"ETag": f'"{zlib.crc32(body)}"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if "weak etag" in habits:
            headers = {"ETag": f"W/{headers['ETag']}"}
        if "no etag" in habits:
            headers = {}
        if "stored gzip" in habits:
            body, headers["Content-Encoding"] = gzip.compress(body, mtime=0), "gzip"
        if "no ranges" not in habits and (
            span := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            start, stop = int(span[1]), min(int(span[2]) + 1, len(body))
            if start >= len(body):
                return self.answer(416, {}, b"")
            stop = min(stop, start + 100) if "short ranges" in habits else stop
            headers["Content-Range"] = (
                f"bytes {start}-{stop - 1}/{'*' if 'no total' in habits else len(body)}"
            )
            status, body = 206, body[start:stop]
        if "gzip on the fly" in habits:
            body, headers["Content-Encoding"] = gzip.compress(body, mtime=0), "gzip"
        if "chunked" in habits:
            headers["Transfer-Encoding"] = "chunked"
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        if "no length" in habits:
            headers["Connection"] = "close"
        return self.answer(status, headers, body, cut)

    def answer(self, status, headers, body, cut=False):
        self.send_response(status)
        if not headers.keys() & {"Transfer-Encoding", "Connection"}:
            self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """`hook(path)` may return a status, (status, headers, body), "drop" or "cut". HEAD is not served."""
    pytest.importorskip("obstore")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket.listen(64)
    server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
    server.hook, server.habits, server.absent, server.requests = lambda path: None, (), 404, []
    server.options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
    threading.Thread(target=server.serve_forever, args=(0.005,)).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        # A later server may get the same port.
        retries._has_answered.cache_clear()


@pytest.fixture
def site(tmp_path):
    (tmp_path / "b").mkdir()
    with serving(tmp_path) as server:
        yield server


def s3_error(status, code):
    return (
        status,
        {},
        f"<?xml version='1.0'?>\n<Error><Code>{code}</Code><Token>hush</Token></Error>".encode(),
    )


class Pauses:
    """Stands in for time in `retries`. Each thread has its own, as threads pause side by side."""

    def __init__(self):
        self._seconds = {}

    def sleep(self, seconds):
        self._seconds[threading.get_ident()] = self.now() + seconds

    def now(self):
        return self._seconds.get(threading.get_ident(), 0)

    @property
    def longest(self):
        return max(self._seconds.values(), default=0)


@pytest.fixture
def pauses(monkeypatch):
    pauses = Pauses()
    monkeypatch.setattr(retries, "sleep", pauses.sleep)
    monkeypatch.setattr(retries, "monotonic", pauses.now)
    return pauses
