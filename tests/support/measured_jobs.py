"""Store jobs of middle size, and print as JSON what each planned and what the system saw it read and hold.

Run it with the route of float products, "blas" or "xla", and a folder. glibc has to be told to return
every large block at once (`ENVIRONMENT`), so that the growth of the process is that of its arrays.
"""

import gc
import json
import re
import sys
from pathlib import Path

import numpy as np

import ooc
from ooc.scheduler.runtime import platforms
from tests.support.measuring import stored, whole_numbers

MIB = 2**20
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536", "OPENBLAS_NUM_THREADS": "2", "JAX_PLATFORMS": "cpu"}
# `a` and `b` take 64 MiB each, in Zarr and in a .npy file. `c` is compressed, and `g` is int8.
PRODUCTS = {
    "product": (32, lambda xp, a, b, c, g: a[:1500] @ b[:2048, :1100]),
    "row maxima of a product": (48, lambda xp, a, b, c, g: (a[:1024] @ b[:3072].T).max(1)),
    "triangle": (32, lambda xp, a, b, c, g: a[:3072].T @ a[:3072]),
    "two stages": (40, lambda xp, a, b, c, g: abs((a - a.max(0))[:, :512] @ b[:512, :512])),
}
OTHERS = {
    "moments": (32, lambda xp, a, b, c, g: (a * b).mean(0) + a.std(0)),
    "row maxima": (16, lambda xp, a, b, c, g: a.max(1)),
    "positions": (16, lambda xp, a, b, c, g: b.argmax(0)),
    "elementwise": (32, lambda xp, a, b, c, g: a * b + 1),
    "transpose": (24, lambda xp, a, b, c, g: (a[::-1] + b).T),
    "running sums": (32, lambda xp, a, b, c, g: xp.cumsum(a, axis=0)),
    "sort": (32, lambda xp, a, b, c, g: xp.sort(a[:1024], axis=1)),
    "compressed": (16, lambda xp, a, b, c, g: c.sum(0)),
    "int8 product": (24, lambda xp, a, b, c, g: g[:512].astype("f4") @ g[:512].astype("f4").T),
}
JOBS = {"blas": PRODUCTS, "xla": PRODUCTS | OTHERS}


def values():
    a, b = (np.tile(whole_numbers((509, 2048), seed=seed), (17, 1))[:8192] for seed in (0, 1))
    return a, b, a[:4096], a.astype("i1").reshape(1024, -1)


def write_inputs(folder):
    a, b, c, g = values()
    stored(folder / "a.zarr", a, (512, 512))
    np.save(folder / "b.npy", b)
    stored(folder / "c.zarr", c, (512, 512), "auto")
    stored(folder / "g.zarr", g, (512, 2048))


def figure(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def measured(result, path, memory):
    # The first run compiles, and makes BLAS and XLA take what they keep for good.
    result.store(path, memory=memory)
    gc.collect()
    platforms.return_freed_memory()
    # This starts the peak anew.
    Path("/proc/self/clear_refs").write_text("5")
    resident, read = figure("status", "VmRSS"), figure("io", "rchar")
    result.store(path, memory=memory, overwrite=True)
    return {"held": (figure("status", "VmHWM") - resident) * 1024, "read": figure("io", "rchar") - read}


def main(route, folder):
    offered = platforms.features("cpu") - {"blas"} | {route}
    platforms.features = lambda _: offered
    inputs, report = [ooc.open(folder / name) for name in ("a.zarr", "b.npy", "c.zarr", "g.zarr")], {}
    for name, (mebibytes, job) in JOBS[route].items():
        result = job(ooc, *inputs)
        plan = ooc.explain(result, memory=mebibytes * MIB)
        report[name] = {"plan": str(plan), "peak_memory": plan.peak_memory, "bytes_read": plan.bytes_read}
        report[name] |= measured(result, folder / route / f"{name}.zarr", mebibytes * MIB)
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
