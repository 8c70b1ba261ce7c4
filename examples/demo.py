"""Multiply matrices several times larger than the memory budget, and check the product.

NumPy writes the operands and checks the result, a band of rows at a time. Only the product is ooc's.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import zarr

import ooc

BAND = 128
# Rounding in float32 gives about 1e-6, and one wrong element of the product about 1e-2.
TOLERANCE = 1e-4


def write_random_matrix(path: Path, size: int, rng: np.random.Generator) -> None:
    with path.open("wb") as file:
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (size, size)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, size, BAND):
            file.write(rng.random((min(BAND, size - start), size), np.float32) - np.float32(0.5))


def npy_bands(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        (rows, columns), _, dtype = np.lib.format.read_array_header_1_0(file)
        for _ in range(0, rows, BAND):
            yield np.fromfile(file, dtype, BAND * columns).reshape(-1, columns)


def zarr_bands(path: Path) -> Iterator[np.ndarray]:
    stored = zarr.open_array(path, mode="r")
    for start in range(0, stored.shape[0], stored.chunks[0]):
        yield np.asarray(stored[start : start + stored.chunks[0]])


def times(bands: Iterable[np.ndarray], vector: np.ndarray) -> np.ndarray:
    return np.concatenate([np.einsum("ij,j->i", band, vector) for band in bands])


def product_error(a: Path, b: Path, c: Path, vector: np.ndarray) -> float:
    """How far `C t` is from `A (B t)`, at worst, relative to a typical element."""
    expected = times(npy_bands(a), times(npy_bands(b), vector))
    return float(np.abs(times(zarr_bands(c), vector) - expected).max() / np.sqrt(np.mean(expected**2)))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.{0 if count >= 1e7 else 2}f} MB"


def run(folder: Path, size: int, memory: str) -> None:
    a, b, c = folder / "a.npy", folder / "b.npy", folder / "c.zarr"
    rng = np.random.default_rng(0)
    print(f"Writing two {size} x {size} float32 matrices of {megabytes(4 * size**2)} each", flush=True)
    write_random_matrix(a, size, rng)
    write_random_matrix(b, size, rng)

    product = ooc.open(a) @ ooc.open(b)
    plan = ooc.explain(product, memory=memory)
    print(f"\n{plan}\n", flush=True)
    start = time.perf_counter()
    product.store(c, memory=memory)
    seconds = time.perf_counter() - start

    data = 3 * product.nbytes
    print(f"Data         {megabytes(data)} in three matrices, {data / plan.budget:.1f} times the budget")
    print(f"Budget       {megabytes(plan.budget)}")
    print(f"Peak memory  {megabytes(peak_bytes())} for the whole process, with Python and JAX")
    print(f"Speed        {2 * size**3 / seconds / 1e9:.1f} GFLOP/s, {seconds:.1f} s", flush=True)
    error = product_error(a, b, c, rng.standard_normal(size))
    if not error <= TOLERANCE:
        sys.exit(f"Check        FAILED: relative error {error:.1e}, above {TOLERANCE:.0e}")
    print(f"Check        passed: relative error {error:.1e} against NumPy, through a random vector")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=11264, help="each matrix's side (default: %(default)s)")
    parser.add_argument("--memory", default="160MB", help="the budget (default: %(default)s)")
    # The system's temporary folder may itself be held in memory.
    parser.add_argument("--folder", default=".", help="where the files go until the end (default: here)")
    args = parser.parse_args()
    if args.size < 1:
        parser.error("--size must be at least 1")
    try:
        with (
            ooc.config(memory=args.memory),
            tempfile.TemporaryDirectory("", "ooc-demo-", args.folder) as folder,
        ):
            run(Path(folder), args.size, args.memory)
    except (OSError, ValueError, MemoryError) as error:
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
