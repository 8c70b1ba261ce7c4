"""Tell xarray how to compute a lazy array. xarray loads this module through an entry point."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

import ooc
from ooc.options import resolve


class _Namespace:
    """ooc, with the `chunks` argument that xarray passes to `full`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ooc, name)

    def full(self, *args: Any, chunks: Any = None, **kwargs: Any) -> Any:
        return ooc.full(*args, **kwargs)


def _slabs(x: Any, nbytes: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `nbytes`, or one element, that cover `x` in C order."""
    sides = [
        min(max(nbytes // (x.itemsize * math.prod(x.shape[axis + 1 :])), 1), size)
        for axis, size in enumerate(x.shape)
    ]
    cuts = [
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for side, size in zip(sides, x.shape, strict=True)
    ]
    return itertools.product(*cuts)


class ChunkManager(ChunkManagerEntrypoint):
    """An ooc array has no blocks that its user must mind, so to xarray it is one chunk."""

    def __init__(self) -> None:
        """Loads nothing: xarray makes every installed manager, and JAX is slow to import."""

    @property
    def array_cls(self) -> Any:  # type: ignore[override]
        return ooc.Array

    def is_chunked_array(self, data: Any) -> bool:
        return type(data).__module__ == "ooc.array"

    def chunks(self, data: Any) -> Any:
        return tuple((size,) for size in data.shape)

    def normalize_chunks(self, chunks: Any, shape: Any = None, *args: Any, **kwargs: Any) -> Any:
        return tuple((size,) for size in shape)

    def from_array(self, data: Any, chunks: Any, **kwargs: Any) -> Any:
        return ooc.asarray(data)

    def rechunk(self, data: Any, chunks: Any, **kwargs: Any) -> Any:
        return data

    def compute(self, *data: Any, **options: Any) -> Any:
        return self._replaced(data, ooc.compute(*filter(self.is_chunked_array, data), **options))

    def persist(self, *data: Any, **options: Any) -> Any:
        return self._replaced(data, ooc.persist(list(filter(self.is_chunked_array, data)), **options))

    def _replaced(self, data: tuple, results: Any) -> tuple:
        remaining = iter(results)
        return tuple(next(remaining) if self.is_chunked_array(x) else x for x in data)

    @property
    def array_api(self) -> Any:
        return _Namespace()

    def store(self, sources: Any, targets: Any, **kwargs: Any) -> None:
        """Serve `to_netcdf` and `to_zarr`. Slabs go one after another, so writers never share a chunk."""
        if not kwargs.get("compute", True):
            raise ValueError(
                "ooc cannot delay xarray's writing. Leave out compute=False, or use x.to_dask()."
            )
        regions, budget = kwargs.get("regions") or [None] * len(sources), resolve({}).budget
        for x, target, region in zip(sources, targets, regions, strict=True):
            starts = [side.start or 0 for side in region] if region else [0] * x.ndim
            # The rest of the budget is for making the slab, and for the copies that encoding it takes.
            for box in _slabs(x, budget // 4) if x.size else ():
                place = tuple(slice(at + s.start, at + s.stop) for at, s in zip(starts, box, strict=True))
                target[place or ...] = x[box].compute()

    def apply_gufunc(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "ooc cannot run a NumPy function block by block. Use ooc.map_tiles, or wrap x.to_dask() instead."
        )
