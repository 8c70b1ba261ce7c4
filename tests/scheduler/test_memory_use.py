"""The budget, measured on real processes. The allowance is that of JAX's runtime for CPUs."""

import os
import subprocess
import sys

import numpy as np
import pytest
import zarr

MIB = 2**20
ALLOWANCE = 350 * MIB
SCRIPT = """
import re, sys, numpy as np, ooc
a, b = ooc.open("a.zarr"), ooc.open("b.npy")
with ooc.config(memory=int(sys.argv[1])):
    exec(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read()).group(1))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    values = np.tile(np.random.default_rng(0).standard_normal((1024, 4096), "f4"), (16, 1))
    zarr.create_array(folder / "a.zarr", data=values, chunks=(1024, 1024), compressors=None)
    np.save(folder / "b.npy", values)
    return folder


@pytest.mark.parametrize(
    ("budget", "job"),
    [
        (48 * MIB, "(a[:1024] @ b.T).max(1).compute(); ooc.compute((a * b).mean(0), a.std(1))"),
        (160 * MIB, "ooc.tanh((a - a.mean(0))[:, :512] @ b[:512]).store('c.zarr', overwrite=True)"),
        (64 * MIB, "(a[::-1] + b).T.store('c.zarr', chunks=(64, 16384), overwrite=True)"),
        (
            32 * MIB,
            "x = b.reshape(64, -1); (x @ x.T).compute();"
            "ooc.random.default_rng(0).random((10**4, 10**4)).sum().compute()",
        ),
    ],
)
def test_a_process_stays_within_its_budget_and_the_allowance(folder, budget, job):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, str(budget), job],
        cwd=folder,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert int(done.stdout) * 1024 <= budget + ALLOWANCE
