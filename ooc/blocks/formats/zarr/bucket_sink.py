"""Write a Zarr array below a prefix of an object store."""

import io
import itertools
import math
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.formats.zarr.reader import zarr_reader
from ooc.blocks.io.remote import Remote
from ooc.blocks.reader import Reader
from ooc.blocks.sink import Sink

# Small units spend their time waiting, so several go at once, up to this much in all.
_IN_FLIGHT_BYTES = 2**23
_IN_FLIGHT_REQUESTS = 16


class BucketSink(Sink):
    """An object is durable once its request returns, so there is nothing to sync."""

    def __init__(self, remote: Remote, encoding: Encoding) -> None:
        self.remote, self.encoding, self.write_id = remote, encoding, uuid.uuid4().hex
        self.shape, self.dtype, self.chunk = encoding.shape, encoding.dtype, encoding.unit

    def write(self, origin: Shape, block: np.ndarray) -> None:
        units = self.encoding.units(origin, block)
        unit_bytes = math.prod(self.encoding.unit) * self.dtype.itemsize
        threads = min(min(_IN_FLIGHT_BYTES, block.nbytes) // unit_bytes, _IN_FLIGHT_REQUESTS)
        if threads < 2:
            for unit in units:
                self._put(unit)
            return
        with ThreadPoolExecutor(threads, thread_name_prefix="ooc-upload") as pool:
            while batch := list(itertools.islice(units, 4 * threads)):
                list(pool.map(self._put, batch))

    def _put(self, unit: tuple[Shape, np.ndarray]) -> None:
        index, values = unit
        body = io.BytesIO()
        for piece in self.encoding.encode(values):
            body.write(piece)
        self.remote.child(self.encoding.key(index)).put(body.getvalue())

    def reader(self) -> Reader:
        return zarr_reader(self.remote, self.encoding.metadata(self.write_id))
