"""One SGD step of a dense layer: `ooc.jit` against in-memory `jax.jit` plus a synced write of the weights.

Call `prepare`, then each `run_` function once to compile, and time later calls. `run_in_memory` keeps
its inputs from its first call, so that only the step and the write are timed; `run_ooc` reads them from
disk every time. Both start from the prepared weights and return the loss.
"""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import ooc

# The weights take 1 GiB.
ROWS, COLUMNS, BATCH = 16384, 16384, 2048
MEMORY = "512MB"
RATE = 0.1
INPUTS = ("weights", "x", "y")


def prepare(folder, rows=ROWS, columns=COLUMNS, batch=BATCH):
    rng = ooc.random.default_rng(0)
    weights, x, y = (
        rng.standard_normal(shape, dtype=np.float32)
        for shape in ((rows, columns), (batch, rows), (batch, columns))
    )
    for name, array in zip(INPUTS, (weights / rows**0.5, x, ooc.tanh(y)), strict=True):
        array.store(Path(folder) / f"{name}.zarr", overwrite=True, memory=MEMORY)
    _in_memory.cache_clear()


def step(weights, x, y):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - y) ** 2))(weights)
    return weights - RATE * gradient, loss


ooc_step, jax_step = ooc.jit(step), jax.jit(step)


def _opened(folder):
    return [ooc.open(Path(folder) / f"{name}.zarr") for name in INPUTS]


@functools.lru_cache(maxsize=1)
def _in_memory(folder):
    return [jnp.asarray(array.compute(memory=2 * array.nbytes + 2**28)) for array in _opened(folder)]


def run_ooc(folder, memory=MEMORY):
    _, loss = ooc.save(
        Path(folder) / "stepped.zarr", ooc_step(*_opened(folder)), overwrite=True, memory=memory
    )
    return float(loss)


def run_in_memory(folder):
    weights, loss = jax_step(*_in_memory(folder))
    with open(Path(folder) / "stepped.bin", "wb") as file:
        file.write(np.asarray(weights).data)
        file.flush()
        os.fsync(file.fileno())
    return float(loss)
