"""Write a Zarr array below a prefix of an object store."""

import array
import io
import itertools
import math
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.formats.zarr.reader import zarr_reader
from ooc.blocks.io.remote import Remote
from ooc.blocks.reader import Reader
from ooc.blocks.sink import Sink

# The upload of a small object mostly waits for the server, so several go at once. Each is an encoded
# copy of its values, which is why their bytes together are limited too.
_IN_FLIGHT_BYTES = 2**23
_IN_FLIGHT_REQUESTS = 16


class BucketSink(Sink):
    """An object is durable once its request returns, so there is nothing to sync."""

    def __init__(self, remote: Remote, encoding: Encoding) -> None:
        self.remote, self.encoding, self.write_id = remote, encoding, uuid.uuid4().hex
        self.shape, self.dtype, self.chunk = encoding.shape, encoding.dtype, encoding.file_shape
        # Only of this object's own writes. One that is left out stays a chunk whose absence is an error.
        self._zero_chunks = array.array("q")

    def write(self, origin: Shape, block: np.ndarray) -> None:
        self._zero_chunks.fromlist(list(self.encoding.zero_chunks_in(origin, block)))
        objects = self.encoding.files_in(origin, block)
        object_bytes = math.prod(self.encoding.file_shape) * self.dtype.itemsize
        threads = min(min(_IN_FLIGHT_BYTES, block.nbytes) // object_bytes, _IN_FLIGHT_REQUESTS)
        if threads < 2:
            for one in objects:
                self._put(one)
            return
        with ThreadPoolExecutor(threads, thread_name_prefix="ooc-upload") as pool:
            while batch := list(itertools.islice(objects, 4 * threads)):
                list(pool.map(self._put, batch))

    def _put(self, one: tuple[Shape, np.ndarray]) -> None:
        """Upload a chunk, or a shard if the array has shards."""
        index, values = one
        body = io.BytesIO()
        for piece in self.encoding.encode(values):
            body.write(piece)
        self.remote.child(self.encoding.key(index)).put(body.getvalue())

    def metadata(self) -> dict[str, Any]:
        return self.encoding.metadata(self.write_id, self._zero_chunks)

    def reader(self) -> Reader:
        return zarr_reader(self.remote, self.encoding.metadata(self.write_id))
