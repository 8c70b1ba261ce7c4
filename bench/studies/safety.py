"""What safety costs the square product: `python -m bench.studies.safety [FOLDER]`.

Runs differ by far more than the cost, so this adds up the time of each safeguard within one run. Most of that
time overlaps the kernels, which makes the sum an upper limit.
"""

import functools
import os
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import google_crc32c

from bench.harness import runner
from bench.harness.inputs import Input
from bench.harness.job import import_ooc
from bench.jobs.arrays import output_path
from ooc.blocks.io import durable
from ooc.blocks.io.ledger import LocalSink
from ooc.blocks.transactions.targets import LocalTarget
from ooc.blocks.workspaces.resumable import Journal
from ooc.jobs import store_job

SAFEGUARDS = {
    "checksums": [(google_crc32c, "extend")],
    "fingerprints": [(store_job, "identify")],
    "syncs": [(durable, "start_writeback"), (LocalSink, "sync")],
    "checkpoints": [(Journal, "save")],
    "lock and commit": [(LocalTarget, name) for name in ("__enter__", "finish", "publish", "__exit__")],
}


def main(folder):
    ooc, spent = import_ooc(), Counter()

    def timed(safeguard, function):
        @functools.wraps(function)
        def wrapper(*arguments, **keywords):
            start = time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                spent[safeguard] += time.perf_counter() - start

        return wrapper

    for safeguard, places in SAFEGUARDS.items():
        for owner, name in places:
            setattr(owner, name, timed(safeguard, getattr(owner, name)))
    folder.mkdir(parents=True)
    try:
        a, b = (ooc.open(Input((16384, 16384), (2048, 2048), seed=seed).write(folder)) for seed in (0, 1))
        os.sync()
        runner.evict(folder)
        start = time.perf_counter()
        (a @ b).store(output_path(folder), memory="512MB")
        total = time.perf_counter() - start
    finally:
        shutil.rmtree(folder)
    for safeguard, seconds in [*spent.items(), ("all", spent.total())]:
        print(f"{safeguard}: {seconds:.2f} s of {total:.1f} s, {seconds / total:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "data") / "safety")
