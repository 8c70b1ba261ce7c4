"""Operations on values that fit in memory run together, and equal layers share their compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ooc
from ooc.kernel import Tile, numpy_semantics
from ooc.scheduler.fusion import runs
from ooc.scheduler.run import Run
from tests.support.interrupting import ctrl_c_at_checkpoint
from tests.support.measuring import bytes_read, compilations
from tests.support.random_expressions import Program, within

WIDTH, MEMORY = 64, "600kB"
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 8))


def weights(layers):
    rng = np.random.default_rng(layers)

    def matrix(rows, columns):
        return rng.standard_normal((rows, columns), np.float32) / rows**0.5

    sides = {"qkv": (WIDTH, 3 * WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    blocks = [{name: matrix(*shape) for name, shape in sides.items()} for _ in range(layers)]
    return {"embedding": matrix(50, WIDTH), "blocks": blocks}


def transformer(weights, tokens):
    x = weights["embedding"][tokens]
    for block in weights["blocks"]:
        q, k, v = jnp.split((jax.nn.standardize(x) @ block["qkv"]).reshape(*tokens.shape, 4, -1), 3, -1)
        scores = jnp.where(jnp.tri(tokens.shape[1], dtype=bool), jnp.einsum("bihd,bjhd->bhij", q, k), -1e9)
        x += jnp.einsum("bhij,bjhd->bihd", jax.nn.softmax(scores / 4), v).reshape(x.shape)
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    return x @ weights["embedding"].T


def runs_in(plan):
    kernels = [call.kernel for stage in plan.stages for call in stage.program.phases[0].calls]
    return [kernel for kernel in kernels if isinstance(kernel, Run)]


def test_a_layer_takes_a_stage_for_each_matrix_and_more_layers_compile_nothing(tmp_path, monkeypatch):
    stages = {}
    for layers in (3, 9):
        values = weights(layers)
        result = ooc.jit(transformer)(ooc.save(tmp_path / f"{layers}.zarr", values), TOKENS)
        plan = ooc.explain(result, memory=MEMORY)
        with compilations() as compiled, bytes_read(monkeypatch) as sizes:
            found = result.compute(memory=MEMORY)
        np.testing.assert_allclose(found, jax.jit(transformer)(values, TOKENS), atol=1e-4)
        assert sum(sizes) == pytest.approx(plan.bytes_read, rel=0.01)
        assert sum(sizes) <= 1.1 * sum(x.nbytes for x in jax.tree.leaves(values))
        stages[layers] = len(plan.stages)
    # The plan is kept, so equal layers must not each hold a copy of their graph.
    assert len(set(map(id, runs := runs_in(plan)))) == len(set(runs)) < len(runs) / 2
    assert stages[9] - stages[3] == 6 * 3 and not compiled


@pytest.mark.parametrize("name", ["model.zarr", "model.safetensors"])
def test_a_model_s_plan_shows_a_layer_once_and_its_file_once(name, tmp_path):
    result = ooc.jit(transformer)(ooc.save(tmp_path / name, weights(9)), TOKENS)
    plan = ooc.explain(result, memory=MEMORY)
    assert len(str(plan).splitlines()) < 12 < 27 < len(plan.stages) and "(9 times)" in str(plan)
    assert str(plan).count(name) == plan._repr_html_().count(name) == 1


def test_a_training_step_gives_jax_s_state_after_an_interruption(tmp_path):
    optimiser = optax.sgd(0.1, momentum=0.9)

    def step(weights, state):
        gradient = jax.grad(lambda w: jax.nn.logsumexp(transformer(w, TOKENS), -1).mean())(weights)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(weights, updates), state

    before = weights(2), optimiser.init(weights(2))
    after = ooc.jit(step)(*ooc.save(tmp_path / "before.zarr", before))
    assert runs_in(ooc.explain(*jax.tree.leaves(after), memory=MEMORY))

    with ctrl_c_at_checkpoint(lambda facts: facts["stage"] > 0):
        ooc.save(tmp_path / "after.zarr", after, memory=MEMORY)
    saved = ooc.save(tmp_path / "after.zarr", after, memory=MEMORY)
    for found, expected in zip(*map(jax.tree.leaves, (saved, jax.jit(step)(*before))), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_run_reserves_what_xla_needs(tmp_path):
    gradient = ooc.jit(jax.grad(lambda w: (transformer(w, TOKENS) ** 2).sum()))
    plan = ooc.explain(*jax.tree.leaves(gradient(ooc.save(tmp_path / "w.zarr", weights(1)))), memory=MEMORY)
    tile = Tile((), (), (), 0, None, plan.machine.platform, plan.machine.precision)
    for kernel in set(runs_in(plan)):
        operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in kernel.inputs]
        with numpy_semantics():
            used = jax.jit(lambda *x, f=kernel: f(tile, *x)).lower(*operands).compile().memory_analysis()
        assert used.temp_size_in_bytes <= kernel.scratch(tile), kernel.name


@pytest.mark.parametrize("seed", range(12))
def test_a_long_random_program_gives_numpy_s_answers(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_FEWEST_ENDS", 0)
    program = Program(1000 + seed, tmp_path)
    for _ in range(25):
        program.grow()
    expected, lazy = zip(*program.values[::-4], strict=True)
    memory = program.pick([8000, 30000, 10**6]) + sum(x.nbytes for x in lazy)
    for found, value in zip(within(lambda m: ooc.compute(*lazy, memory=m), memory), expected, strict=True):
        np.testing.assert_allclose(found, value, rtol=1e-9, atol=1e-9, err_msg="\n".join(program.log))
