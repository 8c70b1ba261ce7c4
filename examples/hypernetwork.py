"""Train a hypernetwork whose own weight matrix is several times the memory budget.

Each task is a regression of its own. The hypernetwork turns a task's description into the weights of
a layer, which then predicts that task's targets. Every step is saved, so after a kill the same command
carries on from the last whole step.

    python examples/hypernetwork.py FOLDER --hidden 1024 --width 512 --memory 256MB
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ooc

DESCRIPTION, TASKS, EXAMPLES = 4, 4, 8
OPTIMIZER = optax.adam(1e-2)


def initial_parameters(hidden, width):
    """Lazy arrays: the large matrix is drawn tile by tile as it is first saved."""
    rng = ooc.random.default_rng(0)
    return {
        "encoder": rng.standard_normal((DESCRIPTION, hidden), dtype=np.float32),
        "generator": rng.standard_normal((hidden, width * width), dtype=np.float32),
    }


def batch(step, width):
    """The data of one step, which depends on its number alone."""
    truth = np.random.default_rng(0).standard_normal((DESCRIPTION, width, width), np.float32)
    rng = np.random.default_rng([1, step])
    tasks = rng.standard_normal((TASKS, DESCRIPTION), np.float32)
    x = rng.standard_normal((TASKS, EXAMPLES, width), np.float32)
    return tasks, x, np.tanh(x @ np.tensordot(tasks, truth, 1) / (DESCRIPTION * width) ** 0.5)


def loss(parameters, tasks, x, y):
    code, width = jnp.tanh(tasks @ parameters["encoder"]), x.shape[-1]
    layers = (code @ parameters["generator"]).reshape(len(tasks), width, width)
    return jnp.mean((jnp.tanh(x @ layers / (code.shape[1] * width) ** 0.5) - y) ** 2)


def initial_state(parameters):
    return {"step": 0, "parameters": parameters, "adam": OPTIMIZER.init(parameters)}


def train_step(state, tasks, x, y):
    """Ordinary JAX, which `jax.jit` could run if it fitted in memory."""
    value, gradients = jax.value_and_grad(loss)(state["parameters"], tasks, x, y)
    updates, adam = OPTIMIZER.update(gradients, state["adam"])
    parameters = optax.apply_updates(state["parameters"], updates)
    return {"step": state["step"] + 1, "parameters": parameters, "adam": adam}, value


def train(path, hidden, width, steps):
    """Yield the number and the loss of each step that is still to do."""
    start = ooc.jit(initial_state)(initial_parameters(hidden, width)), 0.0
    state, _ = ooc.load(path, like=start) if path.exists() else ooc.save(path, start)
    step = ooc.jit(train_step)
    for number in range(int(state["step"]), steps):
        state, value = ooc.save(path, step(state, *batch(number, width)), overwrite=True)
        yield number, float(value)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--memory", default="256MB")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    with ooc.config(memory=options.memory):
        for number, value in train(
            options.folder / "state.zarr", options.hidden, options.width, options.steps
        ):
            print(f"step {number}: loss {value:.7f}", flush=True)


if __name__ == "__main__":
    main()
