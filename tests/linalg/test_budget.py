"""What a solver holds on the host, together with the job that it runs, stays within the budget."""

import gc
import tracemalloc

import numpy as np
import pytest

from ooc import linalg
from ooc.jobs import compute as jobs
from tests.support.linalg_matrices import normal

BUDGET = 2_000_000
ARRAYS = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]


@pytest.mark.parametrize(
    ("solver", "shape", "arguments"),
    [
        ("cholesky", (100, 100), ()),
        ("slogdet", (100, 100), ()),
        ("qr", (9000, 40), ()),
        ("truncated_svd", (600, 700), (3,)),
    ],
)
def test_jobs_get_only_what_the_solver_leaves(solver, shape, arguments, stored, monkeypatch):
    a = stored(normal(shape) / 1e6 + np.eye(*shape) * np.r_[[1e6] * 3, [1] * (shape[1] - 3)], (250, 70))
    totals, run = [], jobs.run

    def measured(plan, sinks, options):
        held = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ARRAYS).traces)
        results = sum(sink.array.nbytes for sink in sinks if hasattr(sink, "array"))
        totals.append((held - results, plan.budget))
        run(plan, sinks, options)

    # Compiling is several times slower while allocations are traced.
    getattr(linalg, solver)(a, *arguments, memory=BUDGET)
    monkeypatch.setattr(jobs, "run", measured)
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
