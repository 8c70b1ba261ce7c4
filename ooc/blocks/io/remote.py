"""Objects behind a URL: ranged reads, writes and listings, retried and then raised."""

import contextlib
import copy
import functools
import itertools
import os
import pickle
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ooc.blocks.extras import require

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "https"}
_RETRY = {"max_retries": 6, "backoff": {"init_backoff": timedelta(milliseconds=100)}}
_CLIENT = {"allow_http": True, "timeout": "10m", "read_timeout": "60s"}
_BODY_ATTEMPTS = 3
_STREAM_PIECE = 2**18
_FSSPEC_NAMES = {
    "key": "access_key_id",
    "username": "access_key_id",
    "aws_access_key_id": "access_key_id",
    "secret": "secret_access_key",
    "password": "secret_access_key",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
    "requester_pays": "request_payer",
}
# These tune fsspec's own caches and pools, which have no counterpart here.
_FSSPEC_ONLY = {"use_ssl", "config_kwargs", "skip_instance_cache", "use_listings_cache", "project"}


def is_url(path: object) -> bool:
    return isinstance(path, str) and re.match(r"(?!file:)[a-z][a-z0-9+]+://", path, re.IGNORECASE) is not None


class Entry(NamedTuple):
    """An object in a listing: its key below the prefix, and an etag or else its time of change."""

    key: str
    size: int
    etag: str


class Remote:
    """One object, or a prefix. It pickles, and threads may share it.

    An absent object is FileNotFoundError, a refusal PermissionError, and any other failure OSError.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _SCHEMES or not parts.netloc:
            raise ValueError(
                f"{url!r} is not a URL that ooc can use. It takes s3://bucket/key, gs://bucket/key "
                "and http(s)://host/path."
            )
        self.scheme = _SCHEMES[parts.scheme]
        self.listable = self.scheme in ("s3", "gs")
        # Passwords and signed queries stay out of `url`, which errors and plans show.
        self._origin = f"{self.scheme}://{parts.netloc.rpartition('@')[2]}"
        if self.listable:
            self._root, self.key = self._origin, url.split("://", 1)[1].partition("/")[2].strip("/")
        else:
            self._root = f"{self.scheme}://{parts.netloc}/" + (f"?{parts.query}" if parts.query else "")
            self.key = unquote(parts.path).strip("/")
        settings = _settings(self.scheme, storage_options or {})
        self.endpoint = str(settings.get("endpoint", ""))
        self._settings = pickle.dumps(settings)
        self._store()

    @property
    def url(self) -> str:
        return f"{self._origin}/{self.key}"

    def child(self, key: str) -> "Remote":
        return self._at(f"{self.key}/{key}".strip("/"))

    def parent(self) -> "Remote":
        return self._at(self.key.rpartition("/")[0])

    def head(self) -> Entry:
        with self._errors("read"):
            return self._entry(self._store().head(self.key))

    def exists(self) -> bool:
        try:
            self.head()
        except FileNotFoundError:
            return False
        return True

    def get(self, start: int = 0, stop: int | None = None) -> bytes:
        """Bytes `start` to `stop`, or fewer if the object ends first."""
        if stop is None:
            stop = self.head().size
        buffer = memoryview(bytearray(max(stop - start, 0)))
        size = self.read_into(start, buffer).size
        return bytes(buffer[: max(size - start, 0)])

    def read_into(self, start: int, out: memoryview) -> Entry:
        """Fill `out` from `start` on, as far as the object goes; the entry tells how far that is."""
        if not len(out):
            return self.head()
        for attempt in itertools.count(1):
            with self._errors("read"):
                response = self._request(start, start + len(out))
                if response is None:
                    break
                entry = self._entry(response.meta)
            try:
                with self._errors("read"):
                    _drain(response, start, out[: max(entry.size - start, 0)])
                return entry
            except OSError:
                # obstore retries a request, but not every body that breaks off.
                if attempt == _BODY_ATTEMPTS:
                    raise
                time.sleep(0.1 * attempt)
        return self.head()

    def put(self, data: Any, *, exclusive: bool = False) -> None:
        """Write a contiguous buffer, whole or not at all. If `exclusive`, FileExistsError if it is there."""
        with self._errors("write"):
            mode = "create" if exclusive else "overwrite"
            self._store().put(self.key, data, mode=mode, use_multipart=False if exclusive else None)

    def delete(self, keys: Iterable[str] | None = None) -> None:
        """Remove this object, or these keys below it. What is already absent is no error."""
        paths = iter([self.key] if keys is None else (self.child(key).key for key in keys))
        while batch := list(itertools.islice(paths, 1000)):
            with contextlib.suppress(FileNotFoundError), self._errors("delete"):
                self._store().delete(batch)

    def list(self) -> Iterator[Entry]:
        """Every object below this prefix, in order of key."""
        with self._errors("list"):
            for batch in self._store().list(self.key or None, chunk_size=1000):
                yield from map(self._entry, batch)

    def folders(self) -> Sequence[str]:
        """The names of the prefixes directly below this one."""
        with self._errors("list"):
            found = self._store().list_with_delimiter(self.key or None)["common_prefixes"]
        return [prefix.rstrip("/").rpartition("/")[2] for prefix in found]

    def _at(self, key: str) -> "Remote":
        other = copy.copy(self)
        other.key = key
        return other

    def _store(self) -> Any:
        return _connect(self._root, self._settings, os.getpid())

    def _entry(self, meta: Mapping[str, Any]) -> Entry:
        key = meta["path"].removeprefix(self.key).lstrip("/")
        return Entry(key, meta["size"], meta["e_tag"] or str(meta["last_modified"]))

    def _request(self, start: int, stop: int) -> Any:
        """The response, which may begin before `start`; None if the object ends before it."""
        try:
            return self._store().get(self.key, options={"range": (start, stop)})
        except Exception as error:
            if re.search("RangeNotSupported|NotPartial|non-partial", str(error)):
                return self._store().get(self.key)
            if re.search("416 Range|InvalidRange|StartTooLarge", str(error)) and self.head().size <= start:
                return None
            raise

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        """Turn obstore's errors into built-in ones."""
        known = require("obstore.exceptions", "remote", f"Using {self.url!r}")
        try:
            yield
        except (FileNotFoundError, known.NotFoundError):
            raise FileNotFoundError(f"{self.url!r} does not exist.") from None
        except (known.AlreadyExistsError, known.PreconditionError):
            raise FileExistsError(f"{self.url!r} already exists.") from None
        except (known.PermissionDeniedError, known.UnauthenticatedError) as error:
            raise PermissionError(
                f"Permission to {verb} {self.url!r} was refused. Pass credentials in storage_options, or "
                f'{{"anon": True}} for public data. ({_first_line(error)})'
            ) from None
        except known.BaseError as error:
            raise OSError(f"Could not {verb} {self.url!r}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return re.sub(r"\?\S+|(?<=//)[^/\s]*@", "", str(error).partition("\n")[0])


def _drain(response: Any, start: int, out: memoryview) -> None:
    position, filled = response.range[0] - start, 0
    for piece in response.stream(min_chunk_size=_STREAM_PIECE):
        view = memoryview(piece)
        wanted = view[max(-position, 0) :][: len(out) - filled]
        out[filled : filled + len(wanted)] = wanted
        position, filled = position + len(view), filled + len(wanted)
        if position > len(out):
            break
    if filled < len(out):
        raise ConnectionError(f"The server sent {filled} of the {len(out)} bytes that were asked for.")


def _settings(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """obstore's arguments, from its own spellings or fsspec's."""
    if not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    given = {**(options.get("client_kwargs") or {}), **(options.get("config") or {})}
    given |= {name: value for name, value in options.items() if value is not None}
    client = _CLIENT | dict(given.pop("client_options", {}))
    settings: dict[str, Any] = {"client_options": client, "retry_config": _RETRY}
    for name, value in given.items():
        if name in _FSSPEC_ONLY or name in ("client_kwargs", "config") or value is None:
            continue
        if name == "headers":
            client["default_headers"] = dict(value)
        elif name == "verify":
            client["allow_invalid_certificates"] = value is False
        elif name == "allow_http":
            client[name] = value
        elif name == "token" and scheme == "gs":
            if value == "anon":
                settings["skip_signature"] = True
            elif value not in ("google_default", "cloud"):
                settings["service_account"] = os.fspath(value)
        elif name == "token":
            settings["session_token"] = value
        elif name == "endpoint_url" and scheme == "gs":
            settings["base_url"] = value
        else:
            settings[_FSSPEC_NAMES.get(name, name)] = value
    return settings


@functools.lru_cache(maxsize=32)
def _connect(root: str, pickled: bytes, pid: int) -> Any:
    """One client, and so one pool of connections, for each bucket in each process."""
    stores = require("obstore.store", "remote", f"Using {root.partition(':')[0]}:// URLs")
    known = require("obstore.exceptions", "remote", "Using URLs")
    settings = pickle.loads(pickled)
    try:
        if root.startswith("http"):
            return stores.HTTPStore.from_url(root, **settings)
        return stores.from_url(root, **settings)
    except (known.BaseError, TypeError) as error:
        raise ValueError(f"These storage_options cannot be used: {_first_line(error)}") from None
