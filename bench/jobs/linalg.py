"""`ooc.linalg` against SciPy and Dask.

- Cholesky of a 16384 x 16384 float32 matrix under 512 MB, against SciPy with the matrix in memory.
  SciPy's time leaves out loading: pass `run_cholesky_scipy` what `load_cholesky` returns.
- The 10 leading singular triplets of a stored 65536 x 4096 float32 matrix, against Dask's
  `svd_compressed` at equal accuracy. `fewest_dask_iterations` finds the cheapest setting at which Dask
  reaches `ACCURACY`, and `svd_error` judges both sides.

The caller times the `run_` functions.
"""

from pathlib import Path

import numpy as np
import scipy.linalg
import zarr

import ooc

MEMORY = "512MB"
SIDE = 16384
SHAPE, K = (65536, 4096), 10
# The largest residual of a triplet, relative to its singular value.
ACCURACY = 1e-4


def _create(path, shape, chunks):
    return zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", compressors=None, overwrite=True)


def cholesky_path(folder):
    return Path(folder) / "covariance.zarr"


def prepare_cholesky(folder, side=SIDE):
    """A Gaussian process's covariance, with noise, of random points in eight dimensions."""
    points = np.random.default_rng(0).standard_normal((side, 8), np.float32) / 3
    halves = (points**2).sum(axis=1) / 2
    stored = _create(cholesky_path(folder), (side, side), (1024, 1024))
    for start in range(0, side, 1024):
        rows = slice(start, start + 1024)
        block = np.exp(points[rows] @ points.T - halves[rows, None] - halves)
        block[:, rows] += np.eye(len(block), dtype=np.float32)
        stored[rows] = block


def load_cholesky(folder):
    return zarr.open_array(cholesky_path(folder), mode="r")[:]


def run_cholesky_scipy(matrix):
    """Overwrites `matrix`, whose transpose is in LAPACK's order, so that nothing is copied."""
    return scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)


def run_cholesky_ooc(folder, memory=MEMORY):
    return ooc.linalg.cholesky(ooc.open(cholesky_path(folder)), memory=memory)


def cholesky_error(folder, factor):
    """The relative residual along a random vector."""
    a, factor = ooc.open(cholesky_path(folder)), ooc.asarray(factor)
    t = np.random.default_rng(1).standard_normal(len(a))
    expected, found = ooc.compute(a @ t, factor @ (factor.T @ t), memory=MEMORY)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def svd_path(folder):
    return Path(folder) / "samples.zarr"


def prepare_svd(folder, shape=SHAPE):
    """Samples whose principal variances fall as 1/i, as those of images and text roughly do."""
    rng, (rows, columns) = np.random.default_rng(0), shape
    axes = np.linalg.qr(rng.standard_normal((columns, columns), np.float32))[0]
    mixing = (axes / np.sqrt(np.arange(1, columns + 1, dtype=np.float32))).T
    stored = _create(svd_path(folder), shape, (1024, 1024))
    for start in range(0, rows, 4096):
        stored[start : start + 4096] = rng.standard_normal((min(4096, rows - start), columns), "f4") @ mixing


def run_svd_ooc(folder, memory=MEMORY):
    triplets = ooc.linalg.truncated_svd(ooc.open(svd_path(folder)), K, tol=ACCURACY, memory=memory)
    return ooc.compute(*triplets)


def run_svd_dask(folder, iterations, oversamples=10):
    """With blocks of whole rows and 64 MiB, and no limit on memory."""
    import dask
    import dask.array as da

    stored = zarr.open_array(svd_path(folder), mode="r")
    a = da.from_zarr(stored, chunks=(4096, stored.shape[1]))
    triplets = da.linalg.svd_compressed(
        a, K, iterator="QR", n_power_iter=iterations, n_oversamples=oversamples, seed=0, compute=True
    )
    return dask.compute(*triplets)


def svd_error(folder, triplets):
    """The largest of |a v - s u| / s and |a.T u - s v| / s, in float64 and without ooc."""
    u, s, vh = (np.asarray(x, np.float64) for x in triplets)
    stored = zarr.open_array(svd_path(folder), mode="r")
    left, right = -u * s, -vh.T * s
    for start in range(0, stored.shape[0], 4096):
        rows = slice(start, start + 4096)
        block = stored[rows].astype(np.float64)
        left[rows] += block @ vh.T
        right += block.T @ u[rows]
    return float(max((np.linalg.norm(x, axis=0) / s).max() for x in (left, right)))


def fewest_dask_iterations(folder, oversamples=10):
    for iterations in range(1, 50):
        if svd_error(folder, run_svd_dask(folder, iterations, oversamples)) <= ACCURACY:
            return iterations
    raise RuntimeError(f"svd_compressed did not reach {ACCURACY} with {oversamples} oversamples.")
