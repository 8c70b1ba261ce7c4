"""Run many jobs of differing shapes and kinds in one process, and print as JSON what it held on the way."""

import json
import re
import sys
import tempfile
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import psutil

import ooc
from tests.support.measuring import compilations, stored, whole_numbers

BUDGET = 4 * 10**6
VALUES = whole_numbers((400, 300))
doubled = ooc.jit(lambda x: jnp.abs(x) * 2)


def kinds(folder):
    """Each job with NumPy's form of it. The cheap ones come several times, to keep the run short."""
    cheap = [
        (lambda x: x + 1, lambda x: x + 1),
        (lambda x: -x.T, lambda x: -x.T),
        (lambda x: x > 0, lambda x: x > 0),
        (lambda x: x[::-2] * x[::2], lambda x: x[::-2] * x[::2]),
    ]
    return [
        *cheap * 4,
        (lambda x: x.std(0), lambda x: x.std(0)),
        (lambda x: x.T @ x, lambda x: x.T @ x),
        (lambda x: (x * 3).store(folder / "y.zarr", overwrite=True), lambda x: x * 3),
        (lambda x: x.max(1).store(folder / "y.npy", overwrite=True), lambda x: x.max(1)),
        (lambda x: abs(x).persist(), abs),
        (lambda x: x[x > 0], lambda x: x[x > 0]),
        (doubled, lambda x: abs(x) * 2),
        (lambda x: ooc.map_tiles(jnp.square, x), np.square),
        (lambda x: ooc.asarray(np.asarray((x - 1).to_jax())), lambda x: x - 1),
    ]


def held():
    process = psutil.Process()
    return {
        "resident": process.memory_info().rss,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "executables": len(jax.extend.backend.get_backend().live_executables()),
    }


def main(count, folder):
    source, jobs, samples = stored(folder / "x.zarr", VALUES, (128, 128)), kinds(folder), []
    users = [
        jax.jit(lambda v: jnp.where(v > 0, v, 0).sum()),
        jnp.cumsum,
        jax.grad(jax.jit(lambda v: jnp.tanh(v).sum())),
    ]
    for function in users:
        function(VALUES[0])
    with ooc.config(memory=BUDGET):
        for i in range(count):
            key = np.s_[: 50 + i % 347, : 20 + i % 277]
            ours, numpys = jobs[i % len(jobs)]
            np.testing.assert_allclose(ours(source[key]).compute(), numpys(VALUES[key]), rtol=1e-5)
            if (i + 1) % (count // 10) == 0:
                samples.append(held())
    with compilations() as compiled_again:
        for function in users:
            function(VALUES[0])
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print(json.dumps({"samples": samples, "peak": peak, "compiled again": len(compiled_again)}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        main(int(sys.argv[1]), Path(root))
