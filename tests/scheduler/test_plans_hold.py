"""What a plan says that a job reads and holds is what the system sees, on both routes of float products."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import zarr

from ooc.ops.products import blas
from tests.support import measured_jobs
from tests.support.measured_jobs import JOBS

CASES = [(route, name) for route in JOBS for name in JOBS[route]]
# Metadata, ledgers and checkpoints.
OTHER_BYTES = 2**16

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads /proc, and tunes glibc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    measured_jobs.write_inputs(folder)
    return folder


@pytest.fixture(scope="module")
def reports(folder):
    if not blas.multiplies(np.dtype("f4")):
        pytest.skip("NumPy's BLAS has no symbol that ooc knows")
    found = {}
    for route in JOBS:
        command = [sys.executable, "-m", measured_jobs.__name__, route, str(folder)]
        done = subprocess.run(
            command, env=os.environ | measured_jobs.ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        found[route] = json.loads(done.stdout)
    return found


@pytest.mark.parametrize(("route", "name"), CASES)
def test_arrays_take_no_more_than_the_planned_peak(reports, route, name):
    report = reports[route][name]
    assert report["peak_memory"] <= JOBS[route][name][0] * measured_jobs.MIB
    # The lower bound shows that the measure sees the arrays, and that the plan does not waste the budget.
    assert report["peak_memory"] / 5 <= report["held"] <= report["peak_memory"]


@pytest.mark.parametrize(("route", "name"), CASES)
def test_the_process_reads_the_planned_bytes(reports, folder, route, name):
    report = reports[route][name]
    planned = report["bytes_read"]
    if name == "compressed":
        # A plan counts such chunks as they are once decoded.
        stored = zarr.open_array(folder / "c.zarr")
        planned *= stored.nbytes_stored() / stored.nbytes
    assert report["read"] == pytest.approx(planned, rel=0.01, abs=OTHER_BYTES)


@pytest.mark.parametrize(("route", "name"), CASES)
def test_the_measured_jobs_are_right_and_take_their_route(reports, folder, route, name):
    expected = JOBS[route][name][1](np, *measured_jobs.values())
    np.testing.assert_allclose(zarr.open_array(folder / route / f"{name}.zarr")[...], expected, rtol=2e-4)
    assert (f"matmul ({route})" in reports[route][name]["plan"]) == (name in measured_jobs.PRODUCTS)
