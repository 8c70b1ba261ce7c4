"""One run of one tool, in a process of its own: `python -m bench.worker JOB TOOL FOLDER SCALE`."""

import json
import logging
import re
import resource
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench.jobs import suite


def _blocks_read():
    return sum(resource.getrusage(who).ru_inblock for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def _bytes_asked_for():
    """By this process's reads, whether the page cache or the disk had them."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text()).group(1))


def _peak(earlier_children):
    # Unlike ru_maxrss, this does not start from the parent's peak.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()).group(1)) * 1024
    child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return max(peak, child * 1024) if child > earlier_children else peak


def _forget_peak():
    """The memory that checking an answer took is not the tool's."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def main(name, tool, folder, scale):
    job, folder = next(job for job in suite.jobs(float(scale)) if job.name == name), Path(folder)
    if tool == "prepare":
        expected = job.prepare(folder)
        np.save(folder / "answer.npy", [] if expected is None else expected)
        return
    if job.folder == "arrays":
        logging.getLogger("ooc").addHandler(logging.StreamHandler())
        logging.getLogger("ooc").setLevel(logging.INFO)
    run = job.tools[tool](folder)
    print("ready", flush=True)
    sys.stdin.readline()
    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    blocks, start = _blocks_read(), time.perf_counter()
    answer = run()
    figures = {"seconds": time.perf_counter() - start, "read": (_blocks_read() - blocks) * 512}
    figures["peak"], answers, times = _peak(children), [], []
    for _ in range(job.repeats):
        if not times and answer:
            answers.append(np.array(answer()))
            _forget_peak()
        del answer
        getattr(run, "reset", lambda: None)()
        asked, start = _bytes_asked_for(), time.perf_counter()
        answer = run()
        times.append(time.perf_counter() - start)
        figures["repeat_read"] = _bytes_asked_for() - asked
    if times:
        figures |= {"repeat_seconds": statistics.median(times), "peak": max(figures["peak"], _peak(children))}
    print(json.dumps(figures), flush=True)
    np.save(folder / "answer.npy", [*answers, answer()] if answer else [])


if __name__ == "__main__":
    main(*sys.argv[1:])
