"""One run of one tool, in a process of its own: `python -m bench.worker JOB TOOL FOLDER SCALE`."""

import json
import logging
import re
import resource
import sys
import time
from pathlib import Path

import numpy as np

from bench.jobs import suite


def _blocks_read():
    return sum(resource.getrusage(who).ru_inblock for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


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
    seconds, read = time.perf_counter() - start, (_blocks_read() - blocks) * 512
    # Unlike ru_maxrss, this does not start from the parent's peak.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()).group(1)) * 1024
    if (child := resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) > children:
        peak = max(peak, child * 1024)
    print(json.dumps({"seconds": seconds, "peak": peak, "read": read}), flush=True)
    np.save(folder / "answer.npy", [] if answer is None else answer())


if __name__ == "__main__":
    main(*sys.argv[1:])
