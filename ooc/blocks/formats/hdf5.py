"""HDF5 datasets, and the conventions of netCDF-4, AnnData and MATLAB v7.3 on top of them."""

import contextlib
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ooc.blocks.boxes import Box, Shape
from ooc.blocks.dtypes import checked_dtype
from ooc.blocks.extras import require
from ooc.blocks.formats.collection import Collection, sparse_error
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.io.limits import MalformedError, checked_shape
from ooc.blocks.io.places import BlobFile, LocalPlace, Place, Version, check_unchanged, place_of
from ooc.blocks.memory import MemoryReader
from ooc.blocks.reader import Layout, Reader
from ooc.errors import CorruptDataError

MAGIC = b"\x89HDF\r\n\x1a\n"
# The signature follows a user block of 0, 512, 1024, ... bytes.
_OFFSETS = (0, *(2**power for power in range(9, 17)))
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
# netCDF puts this before the name of a variable that is named like a dimension, but is not its coordinate.
_RENAMED = "_nc4_non_coord_"
_MATLAB_NUMBERS = {"double", "single", "logical", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))}


def is_hdf5(file: Place, start: bytes) -> bool:
    return any(start.startswith(MAGIC, offset) for offset in _OFFSETS)


class Hdf5Reader(Reader):
    """A dataset that only the HDF5 library can read, such as a chunked one.

    Where `shape` reaches beyond the dataset, it holds the fill value.
    """

    def __init__(
        self, place: Place, version: Version, dataset: Any, shape: Shape, dtype: np.dtype, name: str
    ) -> None:
        self.place, self.version, self.key, self.name = place, version, dataset.name, name
        self.dtype = checked_dtype(dtype, name)
        self.shape, self.chunk = shape, dataset.chunks
        self.layout = dataset_layout(dataset, name, place.latency)
        self.token = repr((place.address, version, self.key, shape, str(self.dtype)))
        # The values of these lie in other files, whose changes cannot be seen from here.
        self._borrowed = bool(dataset.is_virtual or dataset.external)
        self._plugins = bool(_missing_filters(dataset))
        if self._plugins:
            _load_plugins()
            if missing := _missing_filters(dataset):
                raise ValueError(
                    f"{name} is compressed with the HDF5 filter {missing[0]}, which is not installed. "
                    "`pip install hdf5plugin` adds the common ones."
                )

    def read(self, box: Box, out: np.ndarray) -> None:
        try:
            with _opened(self.place) as file:
                if self._plugins:
                    _load_plugins()
                dataset = file[self.key]
                if dataset.shape != self.shape:
                    out[...] = dataset.fillvalue
                    box = tuple(
                        slice(s.start, min(s.stop, n)) for s, n in zip(box, dataset.shape, strict=True)
                    )
                    out = out[tuple(slice(max(side.stop - side.start, 0)) for side in box)]
                if out.size:
                    read_dataset(dataset, box, out, self.name)
        except (OSError, KeyError):
            self.check()
            raise

    def check(self) -> None:
        check_unchanged(self.place, self.version)

    def fingerprint(self) -> str | None:
        return None if self._borrowed else self.place.fingerprint((self.key, str(self.dtype)))

    def paths(self) -> tuple[str, ...]:
        return self.place.paths()


def dataset_layout(dataset: Any, name: str, latency: float = 0.0) -> Layout:
    if dataset.chunks is None:
        return Layout(dataset.shape, latency=latency)
    chunks = checked_shape(dataset.chunks, dataset.dtype.itemsize, name, "chunk shape")
    filtered = dataset.id.get_create_plist().get_nfilters() > 0
    size = math.prod(chunks) * dataset.dtype.itemsize
    return Layout(chunks, filtered, 3 * size if filtered else 0, latency)


def read_dataset(dataset: Any, box: Box, out: np.ndarray, name: str) -> None:
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    stored = dataset.dtype.newbyteorder("=")
    try:
        dataset.read_direct(target.view(stored), box or None)
    except OSError as error:
        if _from_elsewhere(error):
            raise
        place = ", ".join(f"{side.start}:{side.stop}" for side in box)
        raise CorruptDataError(f"{name} is damaged within [{place}]: {error}") from None
    if target is not out:
        out[...] = target


def dataset_reader(place: Place, dataset: Any, *, matlab: bool = False, shape: Shape | None = None) -> Reader:
    """A reader that outlives the open `dataset`, which was found in the file at `place`."""
    if isinstance(place, LocalPlace):
        # An external link leads to another file.
        place = place if dataset.file.filename == place.address else place_of(dataset.file.filename)
    name, version = f"{dataset.name.lstrip('/')!r} in {place.name}", place.version()
    if dataset.shape is None:
        raise ValueError(f"{name} has a null dataspace: it holds no array.")
    dtype = dataset.dtype
    if _h5py(name).check_string_dtype(dtype):
        raise TypeError(f"{name} holds text data, which ooc does not support.")
    if matlab:
        dtype = _matlab_dtype(dataset, name)
        if dataset.attrs.get("MATLAB_empty"):
            sides = checked_shape(dataset[:33].ravel().tolist(), dtype.itemsize, name)
            if 0 not in sides:
                raise MalformedError(f"{name} is marked as empty, but has the shape {sides}.")
            return MemoryReader(np.empty(sides, dtype))
    checked_dtype(dtype, name)
    shape = checked_shape(shape or dataset.shape, dtype.itemsize, name)
    reader: Reader
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() and not dataset.external else None
    plain = dataset.id.get_type() == _h5py(name).h5t.py_create(dataset.dtype, logical=True)
    if offset is not None and dataset.chunks is None and plain:
        reader = FlatReader(place, version, offset, dataset.shape, dtype, name=name)
    else:
        reader = Hdf5Reader(place, version, dataset, shape, dtype, name)
    reader.transposed = matlab and len(reader.shape) > 1
    return reader


def hdf5_collection(place: Place) -> Collection:
    h5py = _h5py(place.name)

    def keys(group: str) -> list[str]:
        found = []

        def note(key: str, item: Any) -> None:
            key = f"{group}/{key}".lstrip("/").replace(_RENAMED, "")
            wanted = isinstance(item, h5py.Dataset) or _is_sparse(item)
            hidden = key.startswith(("#refs#", "#subsystem#"))
            if wanted and not hidden and not _text(item, "NAME").startswith(_BARE_DIMENSION):
                found.append(key)

        with _opened(place) as file:
            if isinstance(top := file.get(group or "/"), h5py.Group):
                top.visititems(note)
        return found

    def member(key: str) -> Reader | None:
        with _opened(place) as file:
            group, slash, last = key.rpartition("/")
            item = file.get(renamed if (renamed := f"{group}{slash}{_RENAMED}{last}") in file else key)
            if item is not None and _is_sparse(item):
                raise sparse_error(f"{key!r} in {place.name}")
            if not isinstance(item, h5py.Dataset) or _text(item, "NAME").startswith(_BARE_DIMENSION):
                return None
            return dataset_reader(place, item, matlab="MATLAB_class" in item.attrs, shape=_netcdf_shape(item))

    with _opened(place) as file:
        anndata = _text(file, "encoding-type") == "anndata" or all(k in file for k in ("X", "obs", "var"))
    return Collection(place.name, keys, member, "X" if anndata else None)


def _h5py(name: str) -> ModuleType:
    return require("h5py", "hdf5", f"Reading the HDF5 data {name}")


@contextlib.contextmanager
def _opened(place: Place) -> Iterator[Any]:
    h5py = _h5py(place.name)
    with contextlib.ExitStack() as stack:
        local = isinstance(place, LocalPlace)
        source = place.address if local else BlobFile(stack.enter_context(place.open()))
        try:
            # Each read takes a chunk once, so a chunk cache would only hold memory. Without one,
            # though, every row of a remote chunk would be a request.
            file = stack.enter_context(h5py.File(source, "r", rdcc_nbytes=0 if local else None))
        except OSError as error:
            if _from_elsewhere(error):
                raise
            raise MalformedError(f"{place.name} is a truncated or malformed HDF5 file: {error}") from None
        try:
            yield file
        except RuntimeError as error:
            raise MalformedError(f"{place.name} is a malformed HDF5 file: {error}") from None


def _from_elsewhere(error: OSError) -> bool:
    """Whether the system or the network failed, rather than HDF5 finding the content wrong."""
    return error.errno is not None or type(error) is not OSError or str(error).startswith("Could not")


def _text(item: Any, attribute: str) -> str:
    value = item.attrs.get(attribute, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _is_sparse(item: Any) -> bool:
    marked = "MATLAB_sparse" in item.attrs or "h5sparse_format" in item.attrs
    return marked or _text(item, "encoding-type") in ("csr_matrix", "csc_matrix")


def _netcdf_shape(dataset: Any) -> Shape:
    """The shape that netCDF shows: an unlimited dimension is as long as the longest variable along it."""
    if dataset.chunks is None:
        return dataset.shape
    shape = list(dataset.shape)
    for axis, limit in enumerate(dataset.maxshape):
        if limit is not None:
            continue
        for scale in [dataset] if dataset.is_scale and axis == 0 else dataset.dims[axis].values():
            if "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in dataset.file.attrs:
                users = scale.attrs.get("REFERENCE_LIST", ())
                lengths = (dataset.file[user].shape[along] for user, along in users)
                shape[axis] = max(shape[axis], len(scale), *lengths)
    return tuple(shape)


def _matlab_dtype(dataset: Any, name: str) -> np.dtype:
    kind, dtype = _text(dataset, "MATLAB_class"), dataset.dtype
    if kind not in _MATLAB_NUMBERS:
        meaning = "text" if kind in ("char", "string") else "object"
        raise TypeError(f"{name} is a MATLAB {kind} ({meaning} data), which ooc does not support.")
    if kind == "logical" or dataset.attrs.get("MATLAB_empty"):
        return np.dtype(bool if kind == "logical" else kind)
    if dtype.names == ("real", "imag") and dtype[0].kind == "f" and dtype.itemsize == 2 * dtype[0].itemsize:
        return np.dtype(f"{dtype[0].byteorder}c{dtype.itemsize}")
    return dtype


def _missing_filters(dataset: Any) -> list[int]:
    settings = dataset.id.get_create_plist()
    used = (settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
    return [number for number in used if not _h5py(dataset.name).h5z.filter_avail(number)]


def _load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401
