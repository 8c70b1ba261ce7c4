"""Run tools in processes of their own, with their files out of the page cache or in it, and check answers."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np


class FailedError(Exception):
    """The tool cannot run this job."""


def evict(folder):
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                descriptor = os.open(Path(parent, name), os.O_RDONLY)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                os.close(descriptor)


def load(folder):
    buffer = bytearray(2**20)
    for file in filter(Path.is_file, folder.rglob("*")):
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def _command(job, tool, folder, scale):
    return [sys.executable, "-m", "bench.worker", job.name, tool, str(folder), str(scale)]


def prepare(job, folder, scale):
    """The right answer, or an empty array if the job has none of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(_command(job, "prepare", folder, scale), check=True)
    return np.load(folder / "answer.npy")


def measure(job, tool, folder, scale, limit):
    """The figures and the answers of one process. After `limit` seconds it is stopped, and has none."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen(_command(job, tool, folder, scale), **pipes) as child:
        try:
            if child.stdout.readline().strip() != "ready":
                raise FailedError
            os.sync()
            load(folder) if job.warm else evict(folder)
            print(file=child.stdin, flush=True)
            start, pause = time.perf_counter(), 0.25
            while not select.select([child.stdout], [], [], pause)[0]:
                if (before := time.perf_counter()) - start > limit:
                    return {"seconds": before - start, "stopped": True}, np.empty(0)
                if job.evict_throughout and not job.warm:
                    cpu = time.process_time()
                    evict(folder)
                    # With many files, evicting must not take the processor from the tool.
                    pause = max(0.25, 30 * (time.process_time() - cpu))
            figures = child.stdout.readline()
            if child.wait():
                raise FailedError
            return json.loads(figures), np.load(folder / "answer.npy")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def check(job, tool, answer, expected):
    allowed = job.tolerance * np.nanmean(abs(expected))
    np.testing.assert_allclose(
        answer, expected, rtol=job.tolerance, atol=allowed, err_msg=f"{tool} on {job.name}"
    )
