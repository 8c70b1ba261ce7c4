"""What a solver holds on the host, together with the job that it runs, stays within the budget."""

import gc
import time
import tracemalloc
import weakref

import numpy as np
import pytest

import ooc
import ooc.jobs.compute
from ooc import linalg
from ooc.scheduler.runtime import buffers
from tests.support.linalg_matrices import normal

BUDGET = 2_000_000
ARRAYS = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]


def array_bytes():
    """The bytes of the NumPy arrays that are alive: the tiles of jobs, and all others."""
    traces = tracemalloc.take_snapshot().filter_traces(ARRAYS).traces
    tiles = sum(trace.size for trace in traces if trace.traceback[0].filename == buffers.__file__)
    return tiles, sum(trace.size for trace in traces) - tiles


def bytes_between_jobs():
    """What is alive now, less the last kernel's tiles if JAX gives them back.

    XLA's thread reports that a kernel is done before it lets go of the operands, and JAX then frees them
    at the next collection. On a busy machine the job's own collection can come too early for that.
    """
    (tiles, others), deadline = array_bytes(), time.monotonic() + 30
    while tiles and time.monotonic() < deadline:
        time.sleep(0.001)
        gc.collect(0)
        tiles, _ = array_bytes()
    return tiles + others


@pytest.mark.parametrize(
    ("solver", "shape", "arguments", "persisted_before"),
    [
        ("cholesky", (100, 100), (), 0),
        ("cholesky", (100, 100), (), 440_000),
        ("cholesky", (100, 100), (), BUDGET),
        ("slogdet", (100, 100), (), 0),
        ("slogdet", (100, 100), (), BUDGET),
        ("qr", (9000, 40), (), 0),
        ("truncated_svd", (600, 700), (3,), 0),
    ],
)
def test_jobs_get_only_what_the_solver_leaves(
    solver, shape, arguments, persisted_before, stored, monkeypatch
):
    a = stored(normal(shape) / 1e6 + np.eye(*shape) * np.r_[[1e6] * 3, [1] * (shape[1] - 3)], (250, 70))
    # What the process has persisted already decides which panels stay in memory.
    monkeypatch.setattr(ooc.jobs.compute, "_persisted", weakref.WeakKeyDictionary())
    _earlier = ooc.zeros(persisted_before, np.uint8).persist(memory="1GB")
    totals, run = [], ooc.jobs.compute.run

    def measured(plan, sinks, options):
        results = sum(sink.array.nbytes for sink in sinks if hasattr(sink, "array"))
        totals.append((bytes_between_jobs() - results, plan.budget))
        run(plan, sinks, options)

    # Compiling is several times slower while allocations are traced.
    getattr(linalg, solver)(a, *arguments, memory=BUDGET)
    monkeypatch.setattr(ooc.jobs.compute, "run", measured)
    # A panel has to be freed at its last use, not whenever the collector next runs.
    gc.disable()
    tracemalloc.start()
    try:
        getattr(linalg, solver)(a, *arguments, memory=BUDGET)
    finally:
        tracemalloc.stop()
        gc.enable()

    assert max(held for held, _ in totals) > 0
    assert max(map(sum, totals)) <= BUDGET * 1.005
