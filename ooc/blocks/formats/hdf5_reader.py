"""Read one HDF5 dataset: straight from its file where it lies there plainly, and otherwise through h5py."""

import math
import os
import sys
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box, Shape
from ooc.blocks.dtypes import checked_dtype
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.formats.hdf5_files import (
    check_filters,
    h5py_for,
    in_use_error,
    is_about_content,
    is_in_use,
    load_plugins,
    opened,
)
from ooc.blocks.formats.hdf5_references import Dependencies, search_prefixes
from ooc.blocks.io.limits import checked_shape
from ooc.blocks.io.places import Place
from ooc.blocks.reader import Layout, Reader
from ooc.errors import CorruptDataError

# A filter takes a chunk as stored and gives a new one, and HDF5 may keep a third between two filters.
_CHUNKS_WHILE_DECODING = 3
# Each read opens the file, and walks its headers and a few nodes of the index of chunks.
_METADATA_BYTES = 6000


class ContiguousReader(FlatReader):
    """A dataset that is one run of bytes, in a file that links may have led to."""

    def __init__(
        self, place: Place, files: Dependencies, offset: int, shape: Shape, dtype: np.dtype, name: str
    ) -> None:
        super().__init__(place, files.files[place.address][1], offset, shape, dtype, name=name)
        self._files = files
        self.token += files.token()

    def check(self) -> None:
        self._files.check()

    def fingerprint(self) -> str | None:
        return self._files.fingerprint(self._meaning)

    def paths(self) -> tuple[str, ...]:
        return self._files.paths()


class Hdf5Reader(Reader):
    """A dataset that only the HDF5 library can read, such as a chunked or a virtual one.

    Where `shape` reaches beyond the dataset, it holds the fill value.
    """

    def __init__(
        self, place: Place, files: Dependencies, dataset: Any, shape: Shape, dtype: np.dtype, name: str
    ) -> None:
        self.place, self._files, self.key, self.name = place, files, dataset.name, name
        self.dtype = checked_dtype(dtype, name)
        self.shape, self.chunk = shape, dataset.chunks
        self.layout = dataset_layout(dataset, files, name, place.latency)
        self._meaning = (self.key, shape, str(self.dtype))
        self.token = repr((place.address, files.token(), self._meaning))
        self._prefixes = search_prefixes(dataset)
        check_filters(dataset, name)
        self._plugins = "hdf5plugin" in sys.modules

    def read(self, box: Box, out: np.ndarray) -> None:
        if self._plugins:
            # This may be a worker, which has not had to load them yet.
            load_plugins()
        try:
            with opened(self.place, self._files.sources_for(box)) as file:
                dataset = self._dataset(file)
                if dataset.shape != self.shape:
                    out.view(dataset.dtype.newbyteorder("="))[...] = dataset.fillvalue
                    box = tuple(
                        slice(s.start, min(s.stop, n)) for s, n in zip(box, dataset.shape, strict=True)
                    )
                    out = out[tuple(slice(max(side.stop - side.start, 0)) for side in box)]
                if out.size:
                    read_dataset(dataset, box, out, self.name)
        except (OSError, KeyError):
            self.check()
            raise

    def _dataset(self, file: Any) -> Any:
        if not any(self._prefixes):
            return file[self.key]
        h5py = h5py_for(self.name)
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_virtual_prefix(os.fsencode(self._prefixes[0]))
        access.set_efile_prefix(os.fsencode(self._prefixes[1]))
        return h5py.Dataset(h5py.h5d.open(file.id, self.key.encode(), access))

    def check(self) -> None:
        self._files.check()

    def fingerprint(self) -> str | None:
        return self._files.fingerprint(self._meaning)

    def paths(self) -> tuple[str, ...]:
        return self._files.paths()


def dataset_reader(
    place: Place,
    dataset: Any,
    files: Dependencies | None = None,
    dtype: np.dtype | None = None,
    shape: Shape | None = None,
) -> Reader:
    """A reader that outlives the open `dataset`, which lies in the file at `place`.

    `files` are those that led to it. `dtype` and `shape` are what a convention makes of its own.
    """
    name, files = dataset_name(place, dataset), files or Dependencies(place, dataset.file)
    files.add_sources(place, dataset, name)
    if dataset.shape is None:
        raise ValueError(f"{name} has a null dataspace: it holds no array.")
    h5py, dtype = h5py_for(name), dataset.dtype if dtype is None else dtype
    if h5py.check_string_dtype(dtype):
        raise TypeError(f"{name} holds text data, which ooc does not support.")
    checked_dtype(dtype, name)
    shape = checked_shape(shape or dataset.shape, dtype.itemsize, name)
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() and not dataset.external else None
    plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if offset is not None and dataset.chunks is None and plain:
        return ContiguousReader(place, files, offset, dataset.shape, dtype, name)
    return Hdf5Reader(place, files, dataset, shape, dtype, name)


def dataset_name(place: Place, dataset: Any) -> str:
    return f"{dataset.name.lstrip('/')!r} in {place.name}"


def dataset_layout(dataset: Any, files: Dependencies, name: str, latency: float = 0.0) -> Layout:
    if dataset.chunks is None:
        return Layout(dataset.shape, False, _CHUNKS_WHILE_DECODING * files.source_chunk_bytes, latency)
    chunks = checked_shape(dataset.chunks, dataset.dtype.itemsize, name, "chunk shape")
    filtered = dataset.id.get_create_plist().get_nfilters() > 0
    size = math.prod(chunks) * dataset.dtype.itemsize
    workspace = _CHUNKS_WHILE_DECODING * size if filtered else 0
    return Layout(chunks, filtered, workspace, latency, metadata_bytes=_METADATA_BYTES)


def read_dataset(dataset: Any, box: Box, out: np.ndarray, name: str) -> None:
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    try:
        dataset.read_direct(target.view(dataset.dtype.newbyteorder("=")), box or None)
    except OSError as error:
        if not is_about_content(error):
            raise
        if is_in_use(error):
            raise in_use_error(f"A source of {name}", error) from None
        if "allocation failed" in str(error):
            raise MemoryError(f"HDF5 ran out of memory while reading {name}: {error}") from None
        check_filters(dataset, name)
        place = ", ".join(f"{side.start}:{side.stop}" for side in box)
        raise CorruptDataError(f"{name} is damaged within [{place}]: {error}") from None
    if target is not out:
        out[...] = target
