"""Folders of unfinished work, each locked by one living process at most."""

import errno
import json
import os
import socket
import time
import weakref
from contextlib import suppress
from typing import Any

import psutil

from ooc.blocks.io import durable, optional_calls

LOCK = "lock"
# Long enough for a process that has just got the lock to write its name there.
_NAMING_SECONDS = 0.1
_TIDYING_SECONDS = 600
_locked_folders: "weakref.WeakSet[LockedFolder]" = weakref.WeakSet()


def this_process() -> dict[str, Any]:
    owner: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid()}
    # The time of its start tells it from a later process with the same id. A sandbox may hide that.
    with suppress(OSError, psutil.Error):
        owner["started"] = psutil.Process().create_time()
    return owner


def parse_owner(record: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(owner := json.loads(record), dict):
            return owner
    return {}


def is_alive(owner: dict[str, Any]) -> bool | None:
    """Whether the process that `this_process` described still runs; None if it is on another machine."""
    if owner.get("host", socket.gethostname()) != socket.gethostname():
        return None
    try:
        with suppress(OSError, psutil.Error, KeyError):
            process = psutil.Process(owner["pid"])
            same = abs(process.create_time() - owner["started"]) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE
        # Either it is gone, or the system hides it, as /proc may hide the processes of other users.
        return _has_process(owner["pid"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return False


def _has_process(pid: int) -> bool:
    if os.name != "posix":
        return psutil.pid_exists(pid)
    try:
        # Signal 0 is never sent. psutil would go on to look in /proc.
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return pid > 0


def refusal(target: str, owner: dict[str, Any]) -> BlockingIOError:
    writer = f"Process {owner['pid']} on {owner.get('host')}" if "pid" in owner else "Another process"
    return BlockingIOError(
        errno.EAGAIN, f"{writer} is already writing {target!r}. Wait for it, or store to another path."
    )


class LockedFolder:
    """A folder, created if need be, and a lock on it that the system frees when the process dies.

    Raises BlockingIOError, naming `purpose`, if another has the lock. An owner that is only `tidying`
    (removing or restoring what a dead process left) will soon be done, so it is waited for.
    """

    def __init__(self, path: str, purpose: str, *, tidying: bool = False, mode: int = 0o777) -> None:
        self.path = path
        self._lock = os.path.join(path, LOCK)
        self._descriptor: int | None = None
        # False on a file system without locks, where only the owner's name in the file keeps others out.
        self.has_system_lock = False
        optional_calls.require_posix(purpose)
        start = time.monotonic()
        while (owner := self._try_lock(tidying, mode)) is not None:
            patience = _TIDYING_SECONDS if owner.get("tidying") else _NAMING_SECONDS
            if tidying or time.monotonic() - start > patience:
                raise refusal(purpose, owner)
            time.sleep(0.005)
        _locked_folders.add(self)
        assert self._descriptor is not None
        try:
            record = json.dumps(this_process() | {"tidying": tidying}).encode()
            durable.write_at(self._descriptor, record.ljust(512), 0)
        except OSError as error:
            # Beside a system lock the name only serves messages, and a full disk must not prevent
            # tidying it. Otherwise the name is the lock, and we do not have it.
            if not (self.has_system_lock or tidying):
                self.release()
                error.filename = self._lock
                raise

    def _try_lock(self, tidying: bool, mode: int) -> dict[str, Any] | None:
        """None on success, and otherwise what is known of the owner."""
        if not tidying:
            with suppress(FileExistsError):
                os.mkdir(self.path, mode)
        if os.path.islink(self.path):
            raise NotADirectoryError(f"{self.path!r} is a link where ooc needs a folder. Remove it.")
        try:
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
        except FileNotFoundError:
            return {}
        except OSError:
            durable.remove_if_empty([self.path])
            raise
        try:
            # The last owner may have unlinked this file between our opening and locking it.
            if self._takes(descriptor, tidying) and os.path.samestat(
                os.fstat(descriptor), os.stat(self._lock)
            ):
                self._descriptor = descriptor
                return None
            return _owner_in(descriptor)
        except FileNotFoundError:
            return {}
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def _takes(self, descriptor: int, tidying: bool) -> bool:
        try:
            self.has_system_lock = optional_calls.lock(descriptor, wait=False)
        except BlockingIOError:
            return False
        if self.has_system_lock:
            return True
        # Whether a process on another machine lives is unknown. A writer may take over from it, but
        # its work is never swept away.
        alive = is_alive(_owner_in(descriptor))
        return alive is False or (alive is None and not tidying)

    @property
    def is_locked(self) -> bool:
        return self._descriptor is not None

    def empty(self) -> None:
        for name in os.listdir(self.path):
            if name != LOCK:
                durable.remove(os.path.join(self.path, name))

    def release(self) -> None:
        if self._descriptor is not None:
            # Where there are no locks, the name alone would keep the folder locked.
            with suppress(OSError):
                os.ftruncate(self._descriptor, 0)
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def __del__(self) -> None:
        # Ctrl-C at the wrong moment must not leave a notebook's kernel holding the lock.
        self._close()

    def remove(self) -> None:
        """Delete the folder and release it. What resists is left for a later sweep."""
        try:
            with suppress(OSError):
                if self.is_locked:
                    self.empty()
                    os.unlink(self._lock)
                    self._close()
                    os.rmdir(self.path)
        finally:
            self.release()


def _owner_in(descriptor: int) -> dict[str, Any]:
    return parse_owner(optional_calls.read_bytes(descriptor, 512, 0))


def _release_in_child() -> None:
    # A forked child would keep the locks of a dead parent, and delete a living one's folders at exit.
    for folder in list(_locked_folders):
        folder._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
