"""A shard: many chunks in one file, with an index that gives the offset and length of each."""

import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape, chunks_in, whole_box
from ooc.blocks.formats.zarr.codecs import Pipeline, encode_chunk, written_codecs
from ooc.blocks.io.blobs import Blob
from ooc.errors import CorruptDataError

CODEC = "sharding_indexed"
# The offset and the length of a chunk that is not stored.
ABSENT = 2**64 - 1
_MAX_CHUNKS = 2**24
_INDEX_DTYPE = np.dtype(np.uint64)
# An index can be far longer than what a read wants of its shard, so the process keeps a few, oldest first.
_KEPT_INDEXES, _KEPT_BYTES = 256, 2**23
_kept: dict[Hashable, np.ndarray] = {}
_keeping = threading.Lock()


def sharding_settings(chunks: Shape, codecs: list[Any]) -> dict[str, Any]:
    """The codec's configuration as ooc writes it, around chunks that go through `codecs`."""
    return {
        "chunk_shape": list(chunks),
        "codecs": codecs,
        "index_codecs": written_codecs(None),
        "index_location": "end",
    }


@dataclass(frozen=True)
class Sharding:
    shape: Shape
    chunks: Shape
    index_first: bool
    # The index is itself an array: an offset and a length for each chunk of the shard.
    index: Pipeline

    @classmethod
    def from_settings(cls, shape: Shape, chunks: Shape, settings: Mapping[str, Any]) -> "Sharding":
        counts = tuple(map(operator.floordiv, shape, chunks))
        if any(map(operator.mod, shape, chunks)) or math.prod(counts) > _MAX_CHUNKS:
            raise ValueError(f"shards of {shape} cannot be cut into chunks of {chunks}")
        index = Pipeline.from_v3(settings["index_codecs"], (*counts, 2), _INDEX_DTYPE, 0)
        if not index.raw:
            raise ValueError("the shard index has no fixed size")
        return cls(shape, chunks, {"start": True, "end": False}[settings.get("index_location", "end")], index)

    def read_index(self, blob: Blob) -> np.ndarray:
        codec = self.index
        if blob.size < codec.max_stored:
            raise CorruptDataError(f"Shard {blob.name} is truncated: it is shorter than its index.")
        data = np.empty(codec.max_stored, np.uint8)
        blob.read_into(0 if self.index_first else blob.size - len(data), data)
        index = codec.decode(data, f"The index of shard {blob.name}")
        return index.transpose(np.argsort(codec.order).tolist())

    def kept_index(self, blob: Blob, job: Hashable) -> np.ndarray:
        """As `read_index`, but without reading if `job` has lately met the same file, unchanged."""
        if (stamp := blob.stamp()) is None or self.index.nbytes > _KEPT_BYTES:
            return self.read_index(blob)
        if (index := _kept.get(key := (job, stamp))) is None:
            index = self.read_index(blob)
            with _keeping:
                _kept[key] = index
                while len(_kept) > _KEPT_INDEXES or sum(x.nbytes for x in _kept.values()) > _KEPT_BYTES:
                    del _kept[next(iter(_kept))]
        return index

    def encode(self, values: np.ndarray, encode: Callable[[np.ndarray], Iterator[Any]]) -> Iterator[Any]:
        """The bytes of a shard with `sharding_settings`. Chunks beyond the edge of `values` are left out."""
        index = np.full(self.index.shape, ABSENT, _INDEX_DTYPE)
        end = 0
        for position, _, part in chunks_in(whole_box(values.shape), self.chunks):
            start = end
            for piece in encode(values[part]):
                end += len(piece)
                yield piece
            index[position] = start, end - start
        yield from encode_chunk(index, index.shape, index.dtype, None)
