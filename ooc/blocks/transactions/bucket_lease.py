"""The lease by which one writer at a time has a prefix of an object store."""

import json
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ooc.blocks.io.remote import Remote, UnsupportedRequestError
from ooc.blocks.transactions import locks

LEASE_KEY = ".ooc-writer"
_RENEW_SECONDS = 10
_EXPIRY_SECONDS = 60
_LONGEST_RECORD = 1024
# The ids of the latest leases that this process has given up. During an outage it cannot say so in the
# bucket, and its next job would otherwise be refused because the holder is alive.
_given_up: deque[str] = deque(maxlen=64)


class Lease:
    """An object that names the writer, who renews it while it lives."""

    def __init__(self, remote: Remote) -> None:
        self._object, self._url = remote.child(LEASE_KEY), remote.url
        self._owner = locks.this_process() | {"id": uuid.uuid4().hex}
        # When the record that was last written was made. Other writers judge the lease by that time.
        self._renewed = 0.0
        self._stopping = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="ooc-lease", daemon=True)

    def _record(self, renewed: float) -> bytes:
        return json.dumps(self._owner | {"renewed": renewed}).encode()

    def _write(self, lease: Remote, *, exclusive: bool = False) -> None:
        now = time.time()
        lease.put(self._record(now), exclusive=exclusive)
        self._renewed = now

    def _holder(self, lease: Remote) -> dict[str, Any] | None:
        try:
            return locks.parse_owner(lease.get(0, _LONGEST_RECORD))
        except FileNotFoundError:
            return None

    def _refuse_if_taken(self) -> bool:
        """Raise if another writer has the lease. Otherwise, whether there is a record to replace."""
        if (holder := self._holder(self._object)) is None:
            return False
        renewed = holder.get("renewed")
        fresh = isinstance(renewed, int | float) and time.time() - renewed < _EXPIRY_SECONDS
        # If the reply to our request was lost, the retry finds the lease that we wrote ourselves.
        ours = holder.get("id") in (self._owner["id"], *_given_up)
        if fresh and not ours and locks.is_alive(holder) is not False:
            raise locks.refusal(self._url, holder) from None
        return True

    def take(self) -> None:
        try:
            # Looking first keeps most second writers out even if the service ignores the write's condition.
            if self._refuse_if_taken() or not self._create():
                self._write(self._object.guarded(self._refuse_if_taken))
                self.confirm()
        except BaseException:
            _given_up.append(self._owner["id"])
            raise
        self._renewer.start()

    def _create(self) -> bool:
        """Write the lease on condition that there is none. False if an unconditional write is needed."""
        try:
            self._write(self._object, exclusive=True)
        except FileExistsError:
            self._refuse_if_taken()
            return False
        except UnsupportedRequestError:
            # The same status can have other causes, and then this fails too.
            self._write(self._object.guarded(self._refuse_if_taken))
            self.confirm()
            warnings.warn(
                f"The service of {self._url!r} has no conditional PUT, so a second writer that starts at the "
                "same moment goes unnoticed. Make sure that only one job writes there.",
                RuntimeWarning,
                stacklevel=1,
            )
        return True

    def confirm(self) -> None:
        """Raise BlockingIOError if another writer has taken the lease."""
        self._confirm(self._object)

    def _confirm(self, lease: Remote) -> None:
        holder = self._holder(lease) or {}
        if holder.get("id") != self._owner["id"]:
            raise locks.refusal(self._url, holder)

    def confirm_if_overdue(self) -> None:
        """Call before each write. Through a long outage the lease expires, and another writer may take it."""
        if time.time() - self._renewed > _EXPIRY_SECONDS / 2:
            self.confirm()

    def _keep_renewing(self) -> None:
        # This loop is the retry. A write that was itself retried for long could land on a successor's lease.
        lease = self._object.impatient()
        while not self._stopping.wait(_RENEW_SECONDS):
            with suppress(OSError):
                self._confirm(lease)
                self._write(lease)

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
            _given_up.append(self._owner["id"])
            self._renewer.join()
        with suppress(OSError):
            self.confirm()
            lease = self._object.guarded(self.confirm_if_overdue)
            lease.delete() if tidied else lease.put(self._record(0))
