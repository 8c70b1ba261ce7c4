"""The lease by which one writer at a time has a prefix of an object store."""

import json
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ooc.blocks.io.remote import Remote
from ooc.blocks.transactions import locks

LEASE_KEY = ".ooc-writer"
_RENEW_SECONDS = 10
_EXPIRY_SECONDS = 60
_LONGEST_RECORD = 1024


class Lease:
    """An object that names the writer, who renews it while it lives."""

    def __init__(self, remote: Remote) -> None:
        self._object, self._url = remote.child(LEASE_KEY), remote.url
        self._owner = locks.this_process() | {"id": uuid.uuid4().hex}
        self._stopping = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="ooc-lease", daemon=True)

    def _record(self, renewed: float) -> bytes:
        return json.dumps(self._owner | {"renewed": renewed}).encode()

    def _holder(self) -> dict[str, Any]:
        try:
            return locks.parse_owner(self._object.get(0, _LONGEST_RECORD))
        except FileNotFoundError:
            return {}

    def take(self) -> None:
        try:
            self._object.put(self._record(time.time()), exclusive=True)
        except FileExistsError:
            holder = self._holder()
            renewed = holder.get("renewed")
            fresh = isinstance(renewed, int | float) and time.time() - renewed < _EXPIRY_SECONDS
            # If the reply to our request was lost, the retry finds the lease that we wrote ourselves.
            if fresh and holder.get("id") != self._owner["id"] and locks.is_alive(holder) is not False:
                raise locks.refusal(self._url, holder) from None
            self._object.put(self._record(time.time()))
            self.confirm()
        self._renewer.start()

    def confirm(self) -> None:
        holder = self._holder()
        if holder.get("id") != self._owner["id"]:
            raise locks.refusal(self._url, holder)

    def _renew(self) -> None:
        while not self._stopping.wait(_RENEW_SECONDS):
            with suppress(OSError):
                self.confirm()
                self._object.put(self._record(time.time()))

    def release(self, tidy: Callable[[], None] | None) -> None:
        """Call `tidy`, which deletes unfinished chunks, and then delete the lease.

        If `tidy` is None or fails, the lease stays, marked as expired. It tells the next writer that the
        objects beside it are ooc's leftovers, which may be deleted, and not a user's files.
        """
        tidied = False
        try:
            with suppress(OSError):
                if tidy is not None:
                    self.confirm()
                    tidy()
                    tidied = True
        finally:
            self._stopping.set()
            self._renewer.join()
        with suppress(OSError):
            self.confirm()
            self._object.delete() if tidied else self._object.put(self._record(0))
