"""A job of a structure that was planned lately is not planned again, and reads its own arrays."""

import weakref

import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from ooc.scheduler.planning import planner, replay
from tests.support.measuring import compilations, stored, whole_numbers
from tests.support.reader_checks import write_plain_bed

A, B, C = (whole_numbers((60, 60), seed=seed) for seed in range(3))


@pytest.fixture
def planned(monkeypatch):
    """A list with an entry for each job that is planned afresh."""
    jobs, best = [], planner._Planner.best
    monkeypatch.setattr(planner._Planner, "best", lambda *args: jobs.append(1) or best(*args))
    return jobs


def step(a, b, rate):
    return ((a - a.mean(0)) @ b[::-1] * rate).max(1)


def test_other_arrays_and_scalars_take_the_same_plan_and_kernels(planned, tmp_path):
    a, b, c = (stored(tmp_path / str(i), x, (16, 16)) for i, x in enumerate((A, B, C)))
    step(a, b, 2).compute(memory="20kB")
    with compilations() as compiled:
        found = step(c, a, 3).compute(memory="20kB")
    np.testing.assert_allclose(found, step(C, A, 3), rtol=1e-5)
    assert (len(planned), compiled) == (1, [])


def test_a_repeated_stencil_under_jit_reads_the_array_of_each_call(planned, tmp_path):
    def stencil(x):
        return jnp.roll(x, 1, 0) + jnp.pad(x, 1)[2:, 1:-1] - 2 * x

    lazy = ooc.jit(stencil)
    for i, values in enumerate((A, B)):
        x = stored(tmp_path / str(i), values, (8, 8), "auto")
        np.testing.assert_array_equal(lazy(x).compute(memory="40kB"), stencil(values))
    assert len(planned) == 1


def test_what_could_change_a_plan_is_planned_afresh(planned, tmp_path):
    a, b = stored(tmp_path / "a", A, (16, 16)), stored(tmp_path / "b", B, (16, 16))
    jobs = [
        (a, b, "20kB"),
        (a, a, "20kB"),
        (a, b, "30kB"),
        (a, stored(tmp_path / "chunks", B, (8, 60)), "20kB"),
        (a, stored(tmp_path / "compressed", B, (16, 16), "auto"), "20kB"),
        (a, stored(tmp_path / "type", B.astype("i2"), (16, 16)), "20kB"),
    ]
    for x, y, memory in jobs:
        np.testing.assert_allclose(
            step(x, y, 2).compute(memory=memory), step(A, A if y is a else B, 2), rtol=1e-5
        )
    assert len(planned) == len(jobs)


def test_a_plan_names_its_own_files(planned, tmp_path):
    plans = [str(ooc.explain(stored(tmp_path / name, A, (16, 16)).sum())) for name in ("first", "second")]
    assert len(planned) == 1 and "second" in plans[1] and "first" not in plans[1]


def test_packed_genotypes_and_positions_are_those_of_the_job(planned, tmp_path):
    for seed in range(2):
        rng, folder = np.random.default_rng(seed), tmp_path / str(seed)
        calls, columns = rng.integers(-1, 3, (41, 50), np.int8), np.array([30, seed, 7, 49 - seed])
        folder.mkdir()
        found = ooc.open(write_plain_bed(folder, calls))[:, columns].sum(1).compute(memory="8kB")
        np.testing.assert_array_equal(found, calls[:, columns].sum(1))
    assert len(planned) == 1


def test_kept_plans_are_few_and_keep_no_array_alive(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_STAGES", 3)
    values = A.copy()
    alive = weakref.ref(values)
    for rows in range(2, 9):
        ooc.explain(ooc.asarray(values)[:rows].sum(0))
    del values
    assert alive() is None and len(replay._plans) == 3
