"""System calls that a platform or a build of Python may lack, and a file system or sandbox may refuse.

Reading needs none of them: each has a plainer substitute, or is only a hint. Writing needs a POSIX system.
"""

import ctypes
import errno
import io
import os
import threading
from contextlib import suppress
from typing import Any

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

# The ways to say "not here". Sandboxes answer EPERM to calls that they do not know.
REFUSED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EPERM)
# Without O_BINARY, Windows would translate line ends. Without O_NONBLOCK, opening a named pipe would hang.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

try:
    # For calls that Python does not wrap. Test for each with `hasattr`.
    LIBC: Any = ctypes.CDLL(None, use_errno=True)
except (OSError, TypeError):
    # Windows and statically linked interpreters have no such handle.
    LIBC = None

_seeking = threading.Lock()


def require_posix(path: str) -> None:
    """Raise unless this system can write `path` safely."""
    if fcntl is None or not hasattr(os, "pwrite"):
        raise OSError(
            errno.ENOSYS,
            f"Writing {path!r} needs the file locks and writes of a POSIX system, which this Python lacks. "
            "Here ooc can only read, and compute what needs no spill (a larger memory= avoids spills). "
            "To write, use Linux or macOS; on Windows, WSL.",
        )


def read_some(descriptor: int, out: Any, offset: int) -> int:
    """One read from `offset` into a buffer of bytes. Returns how many came, which is 0 at the end."""
    if hasattr(os, "preadv"):
        try:
            return os.preadv(descriptor, [out], offset)
        except OSError as error:
            if error.errno not in REFUSED:
                raise
    # Threads share a descriptor's position, so none may move it between the seek and the read.
    with _seeking, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(out) or 0


def length(descriptor: int) -> int:
    """Of a file, or of a block device, for which `fstat` gives 0."""
    with _seeking:
        return os.lseek(descriptor, 0, os.SEEK_END)


def read_bytes(descriptor: int, count: int, offset: int) -> bytes:
    """A few bytes from `offset`; fewer than `count` if the file ends."""
    out = bytearray(count)
    return bytes(out[: read_some(descriptor, out, offset)])


def announce(descriptor: int, offset: int, count: int) -> None:
    """Hint that a range will be read soon. A `count` of 0 reaches to the end of the file."""
    # This runs once for each row of a table, where `suppress` would take as long as the call.
    try:  # noqa: SIM105
        os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_WILLNEED)
    except (AttributeError, OSError):
        pass


def stop_reading_ahead(descriptor: int) -> None:
    """Hint that reads will be scattered, so that the system fetches no more than each asks for."""
    with suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)


def allocate(descriptor: int, offset: int, count: int) -> bool:
    """Give disk blocks to the holes in a range, keeping its bytes. False where that cannot be asked for."""
    if not hasattr(os, "posix_fallocate"):
        return False
    try:
        os.posix_fallocate(descriptor, offset, count)
    except OSError as error:
        if error.errno not in REFUSED:
            raise
        return False
    return True


def set_mode(path: str, mode: int) -> None:
    """Some network and FUSE file systems keep no permissions."""
    try:
        os.chmod(path, mode)
    except OSError as error:
        if error.errno not in REFUSED:
            raise


def lock(descriptor: int, *, shared: bool = False, wait: bool = True) -> bool:
    """Lock a file until `unlock` or until it is closed. False where there are no locks.

    Without `wait`, raises BlockingIOError if another has the lock.
    """
    if fcntl is None:
        return False
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno == errno.EACCES and not wait:
            # SMB's way to say that it is taken.
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None
        if error.errno not in (*REFUSED, errno.ENOLCK):
            raise
        return False
    return True


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync(descriptor: int) -> None:
    """Wait until the drive has what was written. Some network and FUSE file systems offer no way to."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in REFUSED:
            raise


def sync_in_order(descriptor: int) -> None:
    """As `sync`, and nothing that is written later can reach the disk sooner."""
    sync(descriptor)
    # On macOS, fsync leaves the data in the drive's cache, which writes it out in any order.
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
