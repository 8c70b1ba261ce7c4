"""Generated input arrays, written by each format's own library."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import zarr


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str = "f4"
    format: str = "zarr"
    seed: int = 0

    @property
    def nbytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def path(self, folder, format=None):
        name = "-".join(map(str, (self.seed, self.dtype, *self.shape, *self.chunks)))
        return folder / f"{name}.{format or self.format}"

    def blocks(self):
        """Each chunk's box and values. They are windows of one random sequence, which is quick to make."""
        rng, size = np.random.default_rng(self.seed), math.prod(self.chunks)
        pool = rng.integers(-1, 3, 4 * size) if self.dtype == "i1" else rng.standard_normal(4 * size)
        pool = pool.astype(self.dtype)
        for corner in itertools.product(*map(range, [0] * len(self.shape), self.shape, self.chunks)):
            sides = [min(n, length - i) for i, n, length in zip(corner, self.chunks, self.shape, strict=True)]
            start = rng.integers(3 * size)
            box = tuple(slice(i, i + n) for i, n in zip(corner, sides, strict=True))
            yield box, pool[start : start + math.prod(sides)].reshape(sides)

    def values(self):
        whole = np.empty(self.shape, self.dtype)
        for box, block in self.blocks():
            whole[box] = block
        return whole

    def write(self, folder, format=None):
        format = format or self.format
        path = self.path(folder, format)
        if path.exists():
            return path
        staged = path.with_name(f"staged-{path.name}")
        if format == "npy":
            np.save(staged, self.values())
        elif format == "h5":
            import h5py

            with h5py.File(staged, "w") as file:
                file["x"] = self.values()
        elif format == "b2nd":
            import blosc2

            plain = blosc2.CParams(clevel=0, filters=[blosc2.Filter.NOFILTER])
            blosc2.asarray(self.values(), chunks=self.chunks, cparams=plain, urlpath=str(staged), mode="w")
        else:
            codecs = "auto" if format == "zstd" else None
            array = zarr.create_array(
                staged,
                shape=self.shape,
                dtype=self.dtype,
                chunks=self.chunks,
                compressors=codecs,
                overwrite=True,
            )
            for box, block in [(..., self.values())] if format == "zstd" else self.blocks():
                array[box] = block
        return staged.rename(path)
