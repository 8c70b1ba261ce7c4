"""Open a Zarr store, which is one array or a group of them."""

from collections.abc import Iterator

from ooc.blocks.formats import netcdf
from ooc.blocks.formats.collection import Collection, sparse_error
from ooc.blocks.formats.zarr.metadata import Document, array_keys, attributes, find_document
from ooc.blocks.formats.zarr.provenance import checked_spec
from ooc.blocks.formats.zarr.reader import ZarrReader
from ooc.blocks.io.places import Place
from ooc.blocks.reader import Reader

_SPARSE = ("csr_matrix", "csc_matrix")


def open_folder(place: Place) -> Reader | Collection | None:
    document = find_document(place)
    return None if document is None else open_store(place, document)


def open_store(place: Place, document: Document) -> Reader | Collection:
    if not document.is_group:
        return _open_array(place, document)
    encoding = attributes(place, document).get("encoding-type")
    if encoding in _SPARSE:
        raise sparse_error(place.name)

    def find(key: str) -> tuple[Place, Document | None]:
        parts = [part for part in key.split("/") if part]
        if not parts:
            return place, document
        child = place.child("/".join(parts))
        return child, None if ".." in parts else find_document(child)

    def keys(key: str) -> Iterator[str]:
        group, found = find(key)
        if found and found.is_group:
            yield from (f"{key}/{inner}".lstrip("/") for inner in array_keys(group, found))

    def member(key: str) -> Reader | None:
        child, found = find(key)
        opened = found and open_store(child, found)
        return opened if isinstance(opened, Reader) else None

    return Collection(
        place.name, keys, member, "X" if encoding == "anndata" else None, metadata=document.fields
    )


def _open_array(place: Place, document: Document) -> ZarrReader:
    spec = checked_spec(place, document)
    # xarray and netCDF's own library pack integers in Zarr as they do in netCDF files.
    found = attributes(place, document) if spec.dtype.kind in "iu" else {}
    reader = ZarrReader(place, spec, document, netcdf.declared_dtype(spec.dtype, found))
    reader.caveat = netcdf.scaling_caveat(reader.name, found)
    return reader
