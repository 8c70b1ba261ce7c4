"""The matmul job on a cluster of two one-core workers: ooc against dask.array.

The caller starts the cluster with `two_workers`, and times each `run_` function from a cold cache.
"""

import logging
import os
from contextlib import contextmanager

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import ooc

MEMORY = "512MB"
# dask.array takes no budget, so the workers' limit is generous enough that it is not what slows Dask.
WORKER_LIMIT = "2GB"


def _pin(cores, dask_worker):
    """Keep every thread on one core. XLA and BLAS have not started yet, and size their pools from this."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[dask_worker.name % len(cores)]})


def _warm_up():
    ooc.compute(ooc.ones((2, 2)) @ ooc.ones((2, 2)))
    (da.ones((2, 2)) @ np.ones((2, 2))).compute(scheduler="synchronous")


@contextmanager
def two_workers(limit=WORKER_LIMIT):
    """A client whose workers have imported both libraries."""
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=limit,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.run(_pin, sorted(os.sched_getaffinity(0)))
        client.run(_warm_up)
        yield client


def run_ooc(client, a, b, target, memory=MEMORY):
    """`a`, `b` and `target` are paths of Zarr arrays. With `client=None` it is the local executor."""
    (ooc.open(a) @ ooc.open(b)).store(target, memory=memory, executor=client, overwrite=True)


def run_dask(client, a, b, target, chunks=None):
    """`chunks` is the side of Dask's blocks; by default, that of the stores. The result is uncompressed."""
    # Inlined, each task reads its own chunks.
    left, right = (da.from_zarr(str(path), chunks=chunks, inline_array=True) for path in (a, b))
    product = left @ right
    result = zarr.create_array(
        target,
        shape=product.shape,
        dtype=product.dtype,
        chunks=product.chunksize,
        compressors=None,
        overwrite=True,
    )
    da.store(product, result, lock=False, scheduler=client.get)
