"""What a server answers to one request, and how its answers become the bytes of an object."""

import re
import zlib
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from http.client import responses
from typing import Any

from ooc.errors import CorruptDataError

# A body is copied in pieces of about this size, so that a request needs little memory of its own.
PIECE_BYTES = 2**18
_ZLIB_ENCODINGS = {"gzip", "x-gzip", "deflate"}
# Any name outside these two sets is a label that leaves the bytes as they are, such as "aws-chunked".
_OTHER_ENCODINGS = {"br", "zstd", "compress", "x-compress"}
# S3 sends these with a status of 400 or 409, and asks that the request be repeated.
_TRANSIENT_CODES = {"RequestTimeout", "IncompleteBody", "OperationAborted", "ConditionalRequestConflict"}
# The server lacks a feature, or has no space. Every other status from 500 up may pass.
_LASTING_STATUSES = {501, 505, 507}


class RequestError(Exception):
    """One request failed. `Remote` retries it, or turns it into a built-in error.

    `code` is the service's own name for the fault. A `transient` fault may pass, and `unreachable` means that
    no connection was made. `wait` is the pause in seconds that the server asked for.
    """

    def __init__(
        self,
        text: str,
        status: int | None = None,
        code: str = "",
        *,
        transient: bool = False,
        unreachable: bool = False,
        wait: float = 0,
    ) -> None:
        super().__init__(text)
        self.status, self.code, self.wait = status, code, wait
        self.transient, self.unreachable = transient or unreachable, unreachable


class _ChangedError(RequestError):
    """Two replies for one download came from different versions of the object."""


def without_secrets(text: str) -> str:
    """`text` without the queries and passwords of the URLs in it."""
    return re.sub(r"\?\S+|(?<=//)[^/\s]*@", "", text)


def status_error(status: int, body: str, wait: float = 0) -> RequestError:
    # The rest of the body is dropped: S3 repeats the request's signature and token there.
    code, message = (
        found[1] if (found := re.search(f"<{tag}>([^<]{{1,300}})</", body)) else ""
        for tag in ("Code", "Message")
    )
    text = ": ".join(filter(None, [f"{status} {responses.get(status, '')}".strip(), code, message]))
    transient = status in (408, 429) or code in _TRANSIENT_CODES
    transient |= status >= 500 and status not in _LASTING_STATUSES
    return RequestError(without_secrets(text), status, code, transient=transient, wait=wait)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A successful answer to GET, whose body has yet to be read."""

    pieces: Iterable[Any]
    close: Callable[[], None] = lambda: None
    # The position in the object of the body's first byte, if the body is a range and not the whole object.
    start: int | None
    # Of the whole object, if the server says.
    size: int | None
    etag: str
    modified: str
    content_encoding: str
    # False if only the closing of the connection ends the body, so that a cut looks like the end.
    framed: bool = True

    @property
    def tag(self) -> str:
        """Changes with the object. Empty, or beginning with "W/", if it might not."""
        strong = self.etag and not self.etag.startswith("W/")
        return self.etag if strong else f"{self.modified} {self.etag}".strip()


class Download:
    """Fills `out` with an object's bytes from `start` on, as far as the object goes.

    `get` sends a request for a range, or for the whole object if given None. Calling `run` again after a
    `RequestError` carries on from the last byte received. `size` may stay None unless `measure` is set.
    """

    def __init__(
        self,
        get: Callable[[tuple[int, int] | None], Reply],
        name: str,
        start: int,
        out: memoryview,
        *,
        measure: bool = False,
    ) -> None:
        self._get, self._name, self._out, self._measure = get, name, out, measure
        self._start, self._stop = start, start + len(out)
        self.filled, self.tag = 0, ""
        self.size: int | None = None
        # Whether the server named a Content-Encoding, which was undone.
        self.decompressed = False
        self._longest_unframed = -1

    def run(self) -> None:
        try:
            self._fetch()
        except _ChangedError:
            # The bytes so far belong to another version. The new one is read from the start.
            self._fetch()

    def _fetch(self) -> None:
        # One reply is enough, unless the server limits the length of a range or does not frame its body.
        while not self._is_done():
            before = self.filled, self._longest_unframed
            with closing(self._reply(min(self._start + self.filled, self._stop - 1), self._stop)) as reply:
                if self.filled and (reply.tag, reply.size) != (self.tag, self.size):
                    self.filled, self.size, self._longest_unframed = 0, None, -1
                    raise _ChangedError("the object changed while it was being read", transient=True)
                self.tag, self.size = reply.tag, reply.size
                if not self._is_done():
                    self._copy(reply)
            if not self._is_done() and before == (self.filled, self._longest_unframed):
                raise RequestError("the server sent fewer bytes than were asked for", transient=True)

    def _is_done(self) -> bool:
        if self.size is None:
            return self.filled == len(self._out) and not self._measure
        return self._start + self.filled >= min(self._stop, self.size)

    def _reply(self, start: int, stop: int) -> Reply:
        """A reply whose positions count the object's own bytes, and not those of a compressed copy."""
        try:
            reply = self._get((start, stop))
        except RequestError as error:
            if error.status != 416:
                raise
            # The range begins past the end. A reply for the first byte tells where that end is, and whether
            # it is only the end of a compressed copy. An empty object has no first byte either.
            if start:
                return self._reply(0, 1)
            reply = self._get(None)
        if reply.start is not None and (
            # A compressed body can only be decoded from its beginning, and checked at its end.
            reply.size is None or (self._is_compressed(reply) and (reply.start or stop < reply.size))
        ):
            reply.close()
            reply = self._get(None)
        self.decompressed = self._is_compressed(reply)
        if not self.decompressed:
            return reply
        return replace(reply, pieces=self._decompressed(reply), start=None, size=None, framed=True)

    def _is_compressed(self, reply: Reply) -> bool:
        names = re.findall(r"[\w-]+", reply.content_encoding.lower())
        names = [name for name in names if name in _ZLIB_ENCODINGS | _OTHER_ENCODINGS]
        if len(names) > 1 or _OTHER_ENCODINGS.intersection(names):
            reply.close()
            raise RequestError(
                f"the server sends it with Content-Encoding: {reply.content_encoding}, and ooc decodes only "
                "gzip and deflate. Download it first"
            )
        return bool(names)

    def _decompressed(self, reply: Reply) -> Generator[bytes, None, None]:
        either_header = 32 + zlib.MAX_WBITS
        decoder = zlib.decompressobj(either_header)
        try:
            for piece in reply.pieces:
                rest = bytes(piece)
                while rest:
                    if decoder.eof:
                        # A gzip file may be several streams, one after another.
                        decoder = zlib.decompressobj(either_header)
                    yield decoder.decompress(rest, PIECE_BYTES)
                    rest = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
            yield decoder.flush()
        except zlib.error as error:
            raise CorruptDataError(
                f"{self._name} is damaged, or wrongly labelled Content-Encoding: {reply.content_encoding} "
                f"({error})."
            ) from None
        if not decoder.eof and not reply.framed:
            raise RequestError("the connection closed before the end of the body", transient=True)
        if not decoder.eof:
            raise CorruptDataError(f"{self._name} is truncated: its compressed bytes end too soon.")

    def _copy(self, reply: Reply) -> None:
        position = reply.start or 0
        if position > self._start + self.filled:
            raise RequestError("the server sent another range than the one that was asked for")
        for piece in reply.pieces:
            view = memoryview(piece)
            wanted = view[self._start + self.filled - position :][: len(self._out) - self.filled]
            self._out[self.filled : self.filled + len(wanted)] = wanted
            position, self.filled = position + len(view), self.filled + len(wanted)
            if position > self._stop and self._is_done():
                return
        # Two cuts hardly fall at the same byte, so an unframed body is believed when it ends there twice.
        if self.size is None and (reply.framed or position == self._longest_unframed):
            self.size = position
        self._longest_unframed = max(self._longest_unframed, position if self.size is None else -1)
