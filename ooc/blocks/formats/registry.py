"""Tell from its content what a path holds, and open it."""

import os
import stat

from ooc.blocks.formats import bed, hdf5, npy, safetensors
from ooc.blocks.formats.collection import Collection
from ooc.blocks.formats.npz import npz_collection
from ooc.blocks.formats.zarr.group import open_store
from ooc.blocks.formats.zarr.metadata import FILENAMES, find_document, read_json
from ooc.blocks.io.limits import MAX_METADATA_BYTES, MalformedError
from ooc.blocks.io.places import LocalPlace, Place, RemotePlace
from ooc.blocks.io.zip import MAGIC as ZIP_MAGIC
from ooc.blocks.io.zip import Archive, ZipPlace
from ooc.blocks.reader import Reader

# HDF5's signature follows a user block of 0, 512, 1024, ... bytes.
_HDF5_OFFSETS = (0, *(2**power for power in range(9, 17)))
_MODEL_FILES = ("model.safetensors.index.json", "model.safetensors")
_SUFFIXES = (".npy", ".npz", ".zip", ".bed", ".safetensors", ".h5", ".hdf5", ".h5ad", ".nc", ".mat")
_UNREADABLE = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "a classic netCDF file. Convert it to netCDF-4: nccopy -k nc4",
    (b"MATLAB 5.0",): "a MATLAB file from before version 7.3. Save it again with '-v7.3'",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh"): "compressed as a whole. Decompress it first",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, which ooc never loads. Use numpy.save",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data: git lfs pull",
    (b"PAR1", b"ARROW1"): "a Parquet or Arrow table. Convert its columns to .npy or Zarr",
}


def recognise(place: Place) -> Reader | Collection:
    if isinstance(place, RemotePlace):
        return _remote(place)
    mode = os.stat(place.address).st_mode
    if stat.S_ISDIR(mode):
        return _folder(place)
    if not stat.S_ISREG(mode):
        raise ValueError(
            f"{place.name} is a pipe or a device, which cannot be read in place. Save it to a file."
        )
    return _file(place)


def _remote(place: RemotePlace) -> Reader | Collection:
    """A URL does not say whether it is a file or a prefix, so its suffix decides which to try first."""
    likely_file = place.address.lower().endswith((*_SUFFIXES, ".json"))
    if not likely_file:
        try:
            if document := find_document(place):
                return open_store(place, document)
        except PermissionError:
            # A signed URL is good for its own object only.
            return _file(place)
    if place.remote.key and place.remote.exists():
        return _file(place)
    if likely_file and (document := find_document(place)):
        return open_store(place, document)
    raise FileNotFoundError(f"{place.name} does not exist: there is no such object, and no Zarr store.")


def _folder(place: Place) -> Reader | Collection:
    if document := find_document(place):
        return open_store(place, document)
    for filename in _MODEL_FILES:
        if isinstance(place, LocalPlace) and os.path.isfile(place.child(filename).address):
            return _file(place.child(filename))
    raise MalformedError(
        f"{place.name} is a folder but not a Zarr store: it has no zarr.json, .zarray or .zgroup."
    )


def _file(place: Place) -> Reader | Collection:
    with place.open() as blob:
        start = blob.read(0, _HDF5_OFFSETS[-1] + len(hdf5.MAGIC))
        size = blob.size
    if start.startswith(npy.MAGIC):
        return npy.npy_reader(place)
    if start.startswith(ZIP_MAGIC):
        return _archive(ZipPlace(Archive(place)))
    if start.startswith(bed.MAGIC) and (start[2:3] == b"\x01" or not safetensors.is_safetensors(start)):
        return bed.BedReader(place)
    if safetensors.is_safetensors(start):
        return safetensors.safetensors_collection(place)
    if any(start.startswith(hdf5.MAGIC, offset) for offset in _HDF5_OFFSETS):
        return hdf5.hdf5_collection(place)
    if place.address.rpartition("/")[2] in FILENAMES:
        return _folder(place.parent())
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and size <= MAX_METADATA_BYTES:
        files = read_json(place).get("weight_map")
        if isinstance(files, dict):
            return safetensors.index_collection(place, files)
    raise _unrecognised(place, start)


def _archive(root: ZipPlace) -> Reader | Collection:
    names = root.archive.members
    # Zipping a store's folder, rather than its content, puts it one level down.
    stores = {name.rpartition("/")[0] for name in names if name.rpartition("/")[2] in FILENAMES}
    top = min(stores, key=len, default=None)
    if top is not None and all(not top or f"{store}/".startswith(f"{top}/") for store in stores):
        return _folder(root.child(top))
    if top is not None:
        raise ValueError(f"{root.name} holds several Zarr stores and no group above them. Unzip it first.")
    if any(name.endswith(".pkl") for name in names):
        raise ValueError(f"{root.name} holds a pickle, which ooc never loads. Save it as safetensors.")
    return npz_collection(root)


def _unrecognised(place: Place, start: bytes) -> Exception:
    if not start:
        return MalformedError(f"{place.name} is empty. It may have been truncated.")
    for signatures, advice in _UNREADABLE.items():
        if start.startswith(signatures):
            return ValueError(f"{place.name} is {advice}.")
    if all(byte >= 32 or byte in b"\t\r\n" for byte in start[:1024]) and b"\n" in start:
        return ValueError(
            f"{place.name} is text, which cannot be read in place. Convert it to .npy, Zarr or HDF5."
        )
    return MalformedError(
        f"{place.name} is damaged, or not in a format that ooc recognises: Zarr, .npy, .npz, HDF5, netCDF-4, "
        "safetensors or PLINK .bed. For headerless binary, pass shape= and dtype=."
    )
