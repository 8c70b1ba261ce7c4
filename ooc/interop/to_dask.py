"""Hand a lazy array to Dask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc import graph
from ooc.graph import Node
from ooc.interop.display import stored_chunks
from ooc.jobs.compute import compute
from ooc.ops.movement.indexing import index
from ooc.options import Options


@dataclass(frozen=True)
class _Blocks:
    """What Dask slices. Each slice is one job."""

    node: Node
    options: Options
    shape: tuple[int, ...]
    dtype: np.dtype
    ndim: int

    def __getitem__(self, key: Any) -> np.ndarray:
        return compute([index(self.node, key)], self.options)[0]


def to_dask(x: Node, chunks: Any, options: Options) -> Any:
    try:
        import dask.array
    except ImportError as error:
        raise ImportError("to_dask needs Dask. Install ooc with the extra `distributed`.") from error
    # Half the budget for a block leaves the other half for making it.
    limit = min(dask.utils.parse_bytes(dask.config.get("array.chunk-size")), options.budget // 2)
    chunks = dask.array.core.normalize_chunks(
        chunks, x.shape, limit=limit, dtype=x.dtype, previous_chunks=stored_chunks(x)
    )
    return dask.array.from_array(
        _Blocks(x, options, x.shape, x.dtype, x.ndim),
        chunks,
        name=f"ooc-{graph.digest_of(x.digest, chunks, options).hex()}",
        meta=np.empty((0,) * x.ndim, x.dtype),
    )
