"""Tell xarray how to compute a lazy array. xarray loads this module through an entry point."""

from __future__ import annotations

from typing import Any

from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

import ooc
from ooc.options import NAMES, resolve


class _Namespace:
    """ooc, with the `chunks` argument that xarray passes to `full`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ooc, name)

    def full(self, *args: Any, chunks: Any = None, **kwargs: Any) -> Any:
        return ooc.full(*args, **kwargs)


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
        # Not at the top, since that would import JAX whenever xarray looks for its plugins.
        from ooc.jobs.runner import Runner

        # xarray passes its own arguments together with the user's `chunkmanager_store_kwargs`.
        options = resolve({name: value for name, value in kwargs.items() if name in NAMES})
        runner = Runner("Writing for xarray", options, margin=2)
        regions, slab_bytes = kwargs.get("regions") or [None] * len(sources), runner.budget // 4
        for x, target, region in zip(sources, targets, regions, strict=True):
            starts = [side.start or 0 for side in region] if region else [0] * x.ndim
            # The rest of the budget is for making the next slab, and for the copies that encoding takes.
            with runner.holding(slab_bytes):
                for box, values in runner.in_c_order(x._node, slab_bytes // x.itemsize):
                    place = tuple(slice(at + s.start, at + s.stop) for at, s in zip(starts, box, strict=True))
                    target[place or ...] = values

    def apply_gufunc(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "ooc cannot run a NumPy function block by block. Use ooc.map_tiles, or wrap x.to_dask() instead."
        )
