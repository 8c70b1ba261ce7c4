"""Run the recorder and the operator inside compiled code, where a fault may be a hang."""

import functools
import os
import subprocess
import sys

import pytest

from tests.support import callback_cases

SHARDED = "sharded_values_are_gathered"
HANG_PRONE = [name for name in callback_cases.CASES if "deferred" in name or "trains" in name]
RUNS = {
    "all-cores": [name for name in callback_cases.CASES if name != SHARDED],
    "one-core": HANG_PRONE,
    "two-devices": [SHARDED],
}


@functools.cache
def outcome(setting):
    command = [sys.executable, "-m", callback_cases.__name__, setting, *RUNS[setting]]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2" if setting == "two-devices" else "1"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode(), "It hung."
    return done.stdout if done.returncode == 0 else "", done.stderr


@pytest.mark.parametrize(("setting", "name"), [(setting, name) for setting in RUNS for name in RUNS[setting]])
def test_case(setting, name):
    if setting == "one-core" and not hasattr(os, "sched_setaffinity"):
        pytest.skip("This system cannot pin a process to one core.")
    output, errors = outcome(setting)
    assert f"passed {name}\n" in output, errors
