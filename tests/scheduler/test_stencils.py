"""Shifted slices, rolls and pads of one value share a load."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from ooc.blocks.formats.zarr.reader import ZarrReader
from tests.support.measuring import bytes_read, stored, unwritten, whole_numbers

X = whole_numbers((403, 290))
MEMORY = "200kB"


def five_points(xp, x):
    return x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1] - 4 * x[1:-1, 1:-1]


def rolled(xp, x):
    return sum(xp.roll(x, shift, axis) for shift in (1, -1) for axis in range(x.ndim)) - 3 * x


def padded(mode, xp, x):
    p = xp.pad(x, 1, mode)
    return p[1:-1, 2:] + p[1:-1, :-2] + p[2:, 1:-1] + p[:-2, 1:-1] - 4 * x


def assigned(xp, x):
    if xp is jnp:
        return x.at[1:-1, 1:-1].set(five_points(xp, x))
    result = x.copy()
    result[1:-1, 1:-1] = five_points(xp, x)
    return result


def steps(count, stencil, xp, x):
    return functools.reduce(lambda u, _: stencil(xp, u), range(count), x)


PADS = {mode: functools.partial(padded, mode) for mode in ("constant", "edge", "reflect", "wrap")}
STENCILS = {
    "slices": five_points,
    "rolls": rolled,
    "assigned": assigned,
    "computed": lambda xp, x: five_points(xp, abs(x) * x[0]),
    "transposed": lambda xp, x: rolled(xp, x.T),
    "part": lambda xp, x: rolled(xp, x[3:, :-2]),
    "flipped": lambda xp, x: five_points(xp, x)[::-1],
    "interleaved": lambda xp, x: x[:-1:2, ::2] + x[1::2, ::2] - x[:-1:2, 1::2] * x[1::2, 1::2],
    "summed": lambda xp, x: (x[1:] * x[:-1]).sum(0),
    "two steps": functools.partial(steps, 2, five_points),
    **PADS,
}


@pytest.fixture(scope="module")
def x(tmp_path_factory):
    path = tmp_path_factory.mktemp("stencils") / "x.npy"
    np.save(path, X)
    return ooc.open(path)


@pytest.mark.parametrize("name", STENCILS)
def test_a_stencil_reads_its_array_about_once(x, tmp_path, monkeypatch, name):
    with bytes_read(monkeypatch) as sizes:
        result = STENCILS[name](ooc, x).store(tmp_path / "out.npy", memory="400kB")
    assert sum(sizes) <= 1.2 * X.nbytes
    assert np.array_equal(result.compute(), STENCILS[name](np, X))


@pytest.mark.parametrize("name", ["slices", "rolls", "constant", "reflect", "wrap"])
def test_a_stencil_under_jit_reads_its_array_about_once(x, tmp_path, monkeypatch, name):
    stencil = functools.partial(STENCILS[name], jnp)
    with bytes_read(monkeypatch) as sizes:
        result = ooc.jit(stencil)(x).store(tmp_path / "out.npy", memory="400kB")
    assert sum(sizes) <= 1.2 * X.nbytes
    assert np.array_equal(result.compute(), stencil(X))


def test_the_gradient_of_a_stencil_is_a_stencil(x, tmp_path):
    gradient = jax.grad(lambda u: (five_points(jnp, u) ** 2).sum())
    result = ooc.jit(gradient)(x)
    assert ooc.explain(result, memory="400kB").bytes_read <= 1.5 * X.nbytes
    assert np.array_equal(result.store(tmp_path / "out.npy", memory="400kB").compute(), jax.jit(gradient)(X))


@pytest.mark.parametrize("stencil", [five_points, rolled, assigned, PADS["edge"], PADS["constant"]])
def test_many_steps_under_a_budget_too_small_for_their_windows(tmp_path, stencil):
    values = whole_numbers((45, 38), "i8")
    result = steps(4, stencil, ooc, stored(tmp_path / "x", values, (8, 8)))
    assert np.array_equal(
        result.store(tmp_path / "out", memory="16kB").compute(), steps(4, stencil, np, values)
    )


@pytest.mark.parametrize(
    ("shape", "chunks", "stencil", "most"),
    [
        ((3072, 1500), (256, 256), five_points, 1),
        ((3072, 1500), (256, 256), PADS["constant"], 1),
        ((3072, 1500), (256, 256), rolled, 1.17),
        ((4_000_000,), (100_000,), lambda xp, x: xp.diff(x, 3), 1),
        ((256, 128, 128), (32, 32, 64), lambda xp, x: five_points(xp, x)[..., 1:] - x[1:-1, 1:-1, :-1], 1),
    ],
)
@pytest.mark.parametrize("checked", [False, True], ids=["compressed", "checksums"])
def test_chunks_that_tiles_share_are_read_once(tmp_path, monkeypatch, shape, chunks, stencil, most, checked):
    values, path = whole_numbers(shape), tmp_path / "x"
    x = ooc.asarray(values).store(path, chunks=chunks) if checked else stored(path, values, chunks, "auto")
    result, touched, read = stencil(ooc, x), collections.Counter(), ZarrReader._read_stored

    def counted(self, blob, extent, index, *rest):
        touched[index] += 1
        read(self, blob, extent, index, *rest)

    assert ooc.explain(result, memory="16MB").bytes_read <= 1.2 * values.nbytes
    with monkeypatch.context() as patch:
        patch.setattr(ZarrReader, "_read_stored", counted)
        result = result.store(tmp_path / "out", memory="16MB")
    assert touched.total() <= most * len(touched)
    assert np.array_equal(result.compute(), stencil(np, values))


@pytest.mark.parametrize(
    ("shape", "job", "stages", "passes"),
    [
        ((11584, 11584), functools.partial(steps, 10, rolled), 2, 2.5),
        ((11584, 11584), functools.partial(steps, 10, PADS["edge"]), 30, 12),
        ((2**27,), lambda xp, x: xp.diff(x, 150), 5, 5.1),
        ((512, 512, 512), lambda xp, x: five_points(xp, x)[..., 1:] - x[1:-1, 1:-1, :-1], 1, 1.2),
        # Each of the two planes that wrap round the last axis has an element in every row of its chunks.
        ((512, 512, 512), rolled, 1, 2.2),
    ],
)
def test_long_stencils_have_short_plans(tmp_path, shape, job, stages, passes):
    x = unwritten(tmp_path / "x", shape, {1: (2**22,), 2: (2048, 2048), 3: (64, 256, 256)}[len(shape)])
    plan = ooc.explain(job(ooc, x), memory="256MB")
    assert len(plan.stages) <= stages
    assert plan.bytes_read <= passes * x.nbytes
    assert all(sum(nbytes > x.nbytes / 2 for nbytes in s.tiling.load_bytes) <= 1 for s in plan.stages)


def test_slices_that_lie_far_apart_share_nothing(tmp_path):
    x = unwritten(tmp_path / "x", (16384, 16384))
    plan = ooc.explain(x[:2048] + x[-2048:], memory="256MB")
    assert plan.bytes_read == x.nbytes / 4


def test_a_few_rows_of_a_stencil_need_only_their_neighbours(x, monkeypatch):
    with bytes_read(monkeypatch) as sizes:
        result = steps(3, rolled, ooc, x)[:10].compute(memory=MEMORY)
    assert sum(sizes) <= X.nbytes / 10
    assert np.array_equal(result, steps(3, rolled, np, X)[:10])


def test_a_border_may_be_computed_from_the_array_that_it_pads(x):
    def differences(xp, x):
        p = xp.concatenate([abs(x).max(0, keepdims=True), x])
        return p[1:] - p[:-1]

    assert np.array_equal(differences(ooc, x).compute(), differences(np, X))


def test_a_gram_matrix_keeps_its_triangle_beside_a_stencil(tmp_path):
    x = unwritten(tmp_path / "x", (16384, 8192))
    plan = ooc.explain(x[1:].T @ x[1:], abs(x[1:] - x[:-1]).max(), memory="1GB")
    assert "one triangle" in str(plan)


def test_a_product_shares_a_load_only_where_that_saves_reads(tmp_path):
    tall = unwritten(tmp_path / "tall", (2**20, 128), (2**14, 128))
    assert ooc.explain(tall[:-1].T @ tall[1:], memory="256MB").bytes_read <= 1.2 * tall.nbytes
    square = unwritten(tmp_path / "square", (8192, 8192), (256, 256))
    (stage,) = ooc.explain(ooc.roll(square, 1, 0) @ square, memory="32MB").stages
    assert not any(load.windows for phase in stage.program.phases for load in phase.loads)
