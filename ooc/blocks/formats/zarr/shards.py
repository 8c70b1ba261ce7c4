"""A shard: many chunks in one file, with an index that gives the offset and length of each."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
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
        return codec.decode(data, f"The index of shard {blob.name}").transpose(np.argsort(codec.order))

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
