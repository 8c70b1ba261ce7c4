"""Random rows of a large table: `ooc.memmap` against `numpy.memmap` with `jnp.asarray`.

Each of 1,000 steps reads 256 random rows of 128 float32, updates them in JAX and writes them back, and
every 100th flushes. The caller times the two `run_` functions, each from a cold cache.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import ooc

COLUMNS = 128
ROWS = 4_000_000_000 // (4 * COLUMNS)
STEPS, BATCH, FLUSH_EVERY = 1000, 256, 100


def table_path(folder):
    return Path(folder) / "table.npy"


def prepare(folder, rows=ROWS):
    """Write every block, since the holes of a sparse file would be read without touching the disk."""
    rng = np.random.default_rng(0)
    with open(table_path(folder), "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, COLUMNS)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, 2**15):
            file.write(rng.random((min(2**15, rows - start), COLUMNS), np.float32).data)


@jax.jit
def update(values):
    return 0.99 * values + 0.01 * jnp.tanh(values)


def _train(table, read):
    rng = np.random.default_rng(1)
    for step in range(1, STEPS + 1):
        rows = rng.integers(len(table), size=BATCH)
        table[rows] = np.asarray(update(read(rows)))
        if step % FLUSH_EVERY == 0:
            table.flush()


def run_ooc(folder):
    table = ooc.memmap(table_path(folder))
    _train(table, lambda rows: table[rows])


def run_numpy_memmap(folder):
    table = np.load(table_path(folder), mmap_mode="r+")
    _train(table, lambda rows: jnp.asarray(table[rows]))
