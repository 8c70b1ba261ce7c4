"""Stop or fail the file-system steps of a store. Run as a program, it serves requests to do so in children.

The server imports JAX once and computes nothing, so it can fork safely.
"""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ooc
from ooc.blocks.io import durable

OLD = np.arange(32 * 32, dtype=np.int64).reshape(32, 32)
NEW = OLD * 3 + 1
OPTIONS = {"device": "cpu", "memory": "16kB", "progress": False}


def run_job(job, folder):
    """Each job turns `OLD` into `NEW`. Those that overwrite read the target itself."""
    folder = Path(folder)
    if job == "fresh":
        (ooc.asarray(OLD) * 3 + 1).store(folder / "t.zarr", chunks=(8, 16), **OPTIONS)
    elif job in ("tree", "tensors"):
        path = folder / ("t.zarr" if job == "tree" else "t.safetensors")
        ooc.save(path, {k: x * 3 + 1 for k, x in ooc.load(path).items()}, overwrite=True, **OPTIONS)
    elif job == "many":
        x = ooc.asarray(OLD) * 3 + 1
        ooc.store({folder / "t.zarr": x, folder / "t.npy": x}, overwrite=True, **OPTIONS)
    elif job == "spill":
        x = ooc.open(folder / "t.zarr")
        y = ooc.flip(ooc.cumsum(ooc.flip(x * 3 + 1, 0), 0), 0)
        below = ooc.concatenate([y[1:], np.zeros((1, 32), np.int64)])
        (y - below).store(folder / "t.zarr", chunks=(8, 16), overwrite=True, **OPTIONS)
    else:
        name, layout = ("t.npy", {}) if job == "npy" else ("t.zarr", {"chunks": (8, 16)})
        (ooc.open(folder / name) * 3 + 1).store(folder / name, overwrite=True, **layout, **OPTIONS)


@contextmanager
def _no_syncing():
    with (
        mock.patch.object(os, "fsync", os.fstat),
        mock.patch.object(durable, "start_writeback", lambda *_: None),
    ):
        yield


@pytest.fixture(scope="module")
def no_waiting_for_disk():
    """Syncing matters only in a power cut, and would take most of these tests' time."""
    with _no_syncing():
        yield


@contextmanager
def intercepted(on_step, exchange=True):
    """Call `on_step(operation, path)` before each change to the file system."""
    names, lock = {}, threading.RLock()
    real = {name: getattr(os, name) for name in ("open", "pwrite")}
    real_exchange = durable.exchange

    def step(operation, subject):
        with lock:
            on_step(operation, os.fspath(names[subject] if isinstance(subject, int) else subject))

    def plain(operation):
        function = getattr(os, operation)

        def call(subject, *args, **kwargs):
            step(operation, subject)
            return function(subject, *args, **kwargs)

        return call

    def open_(path, flags, *args, **kwargs):
        if flags & os.O_CREAT:
            step("create", path)
        descriptor = real["open"](path, flags, *args, **kwargs)
        names[descriptor] = path
        return descriptor

    def pwrite(descriptor, data, offset):
        # A short write first, as on a disk that is filling, so that the fault tears the data.
        half = real["pwrite"](descriptor, data[: len(data) // 2], offset)
        step("write", descriptor)
        return half + real["pwrite"](descriptor, data[half:], offset + half)

    def exchange_(first, second):
        step("exchange", second)
        return exchange and real_exchange(first, second)

    with ExitStack() as stack:
        for operation in ("mkdir", "rename", "unlink", "rmdir", "fsync", "ftruncate", "chmod"):
            stack.enter_context(mock.patch.object(os, operation, plain(operation)))
        stack.enter_context(mock.patch.object(os, "open", open_))
        stack.enter_context(mock.patch.object(os, "pwrite", pwrite))
        stack.enter_context(mock.patch.object(durable, "exchange", exchange_))
        yield


def kind_of(operation, path, folder):
    """Steps that differ only in a chunk's index, a random name or the array are of one kind."""
    path = re.sub(r"[0-9a-f]{12,}(-\d+)?", "#", path.removeprefix(str(folder)))
    path = re.sub(r"/data/[ab]\b", "/data", path).replace("t.npy", "t.zarr")
    if not path.startswith("/") and path:
        return f"{operation} within a folder that is being removed"
    return f"{operation} {re.sub(r'[0-9]+(/[0-9]+)*', '#', path)}"


def fault_at(kind, count, folder, action):
    """An `on_step` that does `action` at the `count`th step of `kind`. A full disk stays full."""
    seen = []

    def on_step(operation, path):
        if kind_of(operation, path, folder) == kind:
            seen.append(path)
            if len(seen) == count and action != "full":
                os.kill(os.getpid(), getattr(signal, action))
            elif len(seen) == count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if action == "full" and len(seen) >= count and operation in ("create", "write", "mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return on_step


class SmallDisk:
    """From now on, writes may take `free` more blocks. A hole takes one when it is written or allocated.

    Files that exist count as holes but for their first block, as new tables are. Without `reported`, the
    limit is a quota, which `statvfs` does not show. With `shared`, allocating gains nothing, as when the
    blocks are there already but belong to a snapshot too.
    """

    BLOCK = 4096

    def __init__(self, monkeypatch, free, *, reported=True, shared=False):
        self.free, self._taken = free, set()
        pwrite, ftruncate, statvfs = os.pwrite, os.ftruncate, os.statvfs

        def write(descriptor, data, offset):
            return pwrite(descriptor, data[: self._take(descriptor, offset, len(data))], offset)

        def allocate(descriptor, offset, count):
            if not shared and self._take(descriptor, offset, count) < count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def truncate(descriptor, size):
            inode = os.fstat(descriptor).st_ino
            freed = {key for key in self._taken if key[0] == inode and key[1] * self.BLOCK >= size}
            self._taken -= freed
            self.free += len(freed)
            ftruncate(descriptor, size)

        def report(path):
            counts = (10**9, self.free, self.free) if reported else (10**9,) * 3
            return os.statvfs_result((self.BLOCK, self.BLOCK, *counts, *statvfs(path)[5:]))

        for name, call in (("pwrite", write), ("ftruncate", truncate), ("statvfs", report)):
            monkeypatch.setattr(os, name, call)
        monkeypatch.setattr(os, "posix_fallocate", allocate, raising=False)

    def _take(self, descriptor, offset, count):
        """How many of the bytes fit. Like the system, it raises only if none does."""
        inode = os.fstat(descriptor).st_ino
        for block in range(max(offset // self.BLOCK, 1), -(-(offset + count) // self.BLOCK)):
            if (inode, block) not in self._taken:
                if not self.free and block * self.BLOCK > offset:
                    return block * self.BLOCK - offset
                if not self.free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self.free -= 1
                self._taken.add((inode, block))
        return count


def refusing(code):
    """A stand-in for a system call that fails with this `errno`."""

    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


class Server:
    def __init__(self, cache):
        # The children share compiled kernels, which would otherwise take most of their time.
        settings = {
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_PLATFORMS": "cpu",
        }
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | settings,
        )

    def start(self, job, folder, kind, count, action, exchange=True):
        """The child's process id."""
        print(
            json.dumps([job, str(folder), kind, count, action, exchange]), file=self.process.stdin, flush=True
        )
        return int(self.process.stdout.readline())

    def wait(self):
        """The child's exit code once it ends, or None if it has stopped, and must be waited for again."""
        return json.loads(self.process.stdout.readline())

    def run(self, *args, **kwargs):
        self.start(*args, **kwargs)
        return self.wait()

    def close(self):
        self.process.communicate(timeout=30)


INTERRUPTED = 130


def _child(job, folder, kind, count, action, exchange):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with _no_syncing(), intercepted(fault_at(kind, count, folder, action), exchange):
            run_job(job, folder)
    except KeyboardInterrupt:
        # The signal may have cut short the wait for a thread that had already been told to end.
        for thread in threading.enumerate()[1:]:
            thread.join(30)
        return INTERRUPTED if threading.active_count() == 1 else 2
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _serve():
    for name in ("asarray", "open", "store", "save", "cumsum", "flip", "concatenate"):
        getattr(ooc, name)
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            os._exit(_child(*json.loads(line)))
        print(pid, flush=True)
        while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
            print("null", flush=True)
        print(os.waitstatus_to_exitcode(status), flush=True)


if __name__ == "__main__":
    _serve()
