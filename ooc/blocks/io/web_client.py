"""Single GET requests to a web server, sent by urllib3.

obstore's HTTP client will not do: it needs a Content-Length, and it changes the escapes in a path.
"""

import functools
import os
import re
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from ooc.blocks.extras import require
from ooc.blocks.io.replies import PIECE_BYTES, Reply, RequestError, status_error, without_secrets
from ooc.blocks.io.storage_options import StorageSettings, is_true

_MOST_REDIRECTS = 10
# For each host. More requests than this can run at once, but their connections are closed afterwards.
_IDLE_CONNECTIONS = 64
_LONGEST_ERROR_BODY = 2**14
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class WebClient:
    """A failure is a `RequestError`. `root` is the scheme and host, and `query` goes with every request."""

    def __init__(self, root: str, query: str, settings: StorageSettings) -> None:
        if unknown := [*settings.config, *(["credential_provider"] if settings.provider else [])]:
            raise ValueError(
                f"These storage_options cannot be used with an HTTP URL: {', '.join(unknown)}. It takes "
                "headers, verify, client_options and retry_config."
            )
        self._root, self._query, self._options = root, query and f"?{query}", settings.client
        options = self._options
        self._headers = {
            "user-agent": options.get("user_agent", "ooc"),
            # A range of a body that the server has compressed would be of no use.
            "accept-encoding": "identity",
            **{name.lower(): value for name, value in options.get("default_headers", {}).items()},
        }
        self._timeout = _urllib3().Timeout(
            connect=_seconds(options.get("connect_timeout", "5s")),
            read=min(_seconds(options["timeout"]), _seconds(options["read_timeout"])),
        )

    def store(self, variant: str) -> Any:
        """obstore's store for the same server."""
        stores = require("obstore.store", "remote", "Using HTTP URLs")
        url = f"{self._root}/{self._query}"
        return stores.HTTPStore.from_url(url, client_options=self._options, retry_config={"max_retries": 4})

    def get(self, path: str, span: tuple[int, int] | None) -> Reply:
        """`path` is escaped already."""
        url = f"{self._root}/{path}{self._query}"
        headers = self._headers | ({"range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})
        for _ in range(_MOST_REDIRECTS):
            headers = _basic_login(url, "authorization") | headers
            response = self._send(url, headers)
            if response.status in (200, 203, 206):
                return _reply(response)
            try:
                with _errors():
                    body = response.read(_LONGEST_ERROR_BODY).decode(errors="replace")
            finally:
                _close(response)
            if not (location := response.get_redirect_location()):
                wait = response.headers.get("retry-after", "")
                raise status_error(response.status, body, int(wait) if wait.isdecimal() else 0)
            url, before = urljoin(url, location), url
            if _origin(url) != _origin(before):
                # They were meant for the first host, and S3 refuses them beside a signed query.
                headers = {k: v for k, v in headers.items() if k not in ("authorization", "cookie")}
        raise RequestError(f"it redirects more than {_MOST_REDIRECTS} times")

    def _send(self, url: str, headers: dict[str, Any]) -> Any:
        options, (scheme, host) = self._options, _origin(url)
        if scheme != "https" and not (scheme == "http" and is_true(options["allow_http"])):
            raise RequestError(f"it leads to a {scheme}:// URL, which is not allowed")
        if "proxy_url" in options:
            proxies = {scheme: options["proxy_url"], "no": options.get("proxy_excludes", "")}
        else:
            proxies = urllib.request.getproxies_environment()
        direct = urllib.request.proxy_bypass_environment(host, proxies)  # type: ignore[attr-defined]
        with _errors():
            pool = _pool(
                None if direct else proxies.get(scheme, proxies.get("all")),
                is_true(options.get("allow_invalid_certificates")),
                tuple(filter(None, map(options.get, ("root_certificate", "proxy_ca_certificate")))),
                os.getpid(),
            )
            return pool.request(
                "GET",
                urlsplit(url)._replace(netloc=host, fragment="").geturl(),
                headers=headers,
                timeout=self._timeout,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )


def _urllib3() -> Any:
    return require("urllib3", "remote", "Using HTTP URLs")


@functools.lru_cache(maxsize=8)
def _pool(proxy: str | None, trusting: bool, certificates: tuple[str | bytes, ...], pid: int) -> Any:
    """The connections that all arrays with these settings share, in one process."""
    context = ssl.create_default_context()
    for certificate in certificates:
        context.load_verify_locations(cadata=os.fsdecode(certificate))
    if trusting:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    settings = {"maxsize": _IDLE_CONNECTIONS, "ssl_context": context, "cert_reqs": context.verify_mode}
    if proxy is None:
        return _urllib3().PoolManager(**settings)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = _basic_login(proxy, "proxy-authorization")
    return _urllib3().ProxyManager(proxy, proxy_headers=login, proxy_ssl_context=context, **settings)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2]


def _basic_login(url: str, header: str) -> dict[str, str]:
    if not (login := unquote(urlsplit(url).netloc.rpartition("@")[0])):
        return {}
    return {header: _urllib3().make_headers(basic_auth=login)["authorization"]}


def _reply(response: Any) -> Reply:
    def pieces() -> Iterator[bytes]:
        with _errors():
            labelled_page = not start and headers.get("content-type", "").startswith("text/html")
            for piece in response.stream(PIECE_BYTES, decode_content=False):
                # The label alone proves nothing, as some servers give it to every file.
                if labelled_page and re.match(rb"(?i)\s*<(!doctype html|html)", piece):
                    raise RequestError("the server sent a web page in its place, which may ask for a login")
                labelled_page = False
                yield piece

    headers, start, size = response.headers, None, response.length_remaining
    if response.status == 206:
        if not (found := re.match(r"bytes[ =](\d+)-\d+/(\d*)", headers.get("content-range", "").strip())):
            _close(response)
            raise RequestError("the server sent a part of it without saying which")
        start, size = int(found[1]), int(found[2]) if found[2] else None
    return Reply(
        pieces=pieces(),
        close=lambda: _close(response),
        start=start,
        size=size,
        etag=headers.get("etag", ""),
        modified=headers.get("last-modified", ""),
        content_encoding=headers.get("content-encoding", ""),
        framed=response.chunked or response.length_remaining is not None,
    )


def _close(response: Any) -> None:
    """A connection whose body was read to the end is back in the pool already. Any other is dropped."""
    response.close()
    response.release_conn()


@contextmanager
def _errors() -> Iterator[None]:
    known = _urllib3().exceptions
    try:
        yield
    except known.LocationValueError:
        raise RequestError("the address is malformed") from None
    except known.HTTPError as error:
        # A failed handshake is an SSLError too. From a server that has answered before, all are retried.
        unreachable = isinstance(error, known.ConnectTimeoutError | known.ProxyError | known.SSLError)
        raise RequestError(without_secrets(str(error)), transient=True, unreachable=unreachable) from None


def _seconds(duration: str | timedelta) -> float:
    """Of a timedelta, or of text in obstore's form, such as "1min 30s"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    terms = re.findall(r"([\d.]+)\s*(ns|us|ms|[smhdw])", str(duration))
    if not terms:
        raise ValueError(f'{duration!r} in client_options is not a duration. Pass one such as "30s".')
    return sum(float(count) * _SECONDS[name] for count, name in terms)
