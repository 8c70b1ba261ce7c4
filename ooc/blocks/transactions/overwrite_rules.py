"""Which paths a result may take, and what `overwrite=True` may delete."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from ooc.blocks.formats.safetensors import is_safetensors
from ooc.blocks.formats.zarr.facts import members_of, saved_tree

Kind = Literal["array", "npy", "group", "safetensors"]
METADATA_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")
# Chunks under any of Zarr's namings, zarr-python's temporary files, and what file browsers leave.
_ARRAY_PARTS = re.compile(r"(c|\d+)(\.\d+)*|.*\.partial|.*\.__lock|\.DS_Store|\.nfs\w+")
LARGEST_METADATA = 2**24


def parse_metadata(data: bytes | None) -> dict[str, Any]:
    """Empty unless `data` is a JSON object."""
    try:
        document = json.loads(data or b"")
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def local_reader(folder: str | Path) -> Callable[[str], bytes | None]:
    """A function that gives the bytes of a metadata file in `folder`, or None."""

    def read(name: str) -> bytes | None:
        if not os.path.isfile(path := os.path.join(folder, name)) or not os.access(path, os.R_OK):
            return None
        with open(path, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, LARGEST_METADATA))

    return read


def already_exists(name: str) -> FileExistsError:
    return FileExistsError(
        f"{name!r} already exists. Pass overwrite=True to replace it, or choose another path."
    )


def _not_a_store(name: str, what: str) -> FileExistsError:
    return FileExistsError(
        f"{name!r} {what}, and overwrite=True replaces nothing but an array store. "
        "Choose another path, or delete it yourself."
    )


def check_folder(name: str, kind: Kind, entries: Iterable[str], read: Callable[[str], bytes | None]) -> None:
    """Refuse to replace a folder unless it is empty, or holds a store and nothing else."""
    metadata = parse_metadata(read("zarr.json"))
    facts = saved_tree(metadata)
    is_array = metadata.get("node_type") == "array" or "shape" in parse_metadata(read(".zarray"))
    members = members_of(facts["tree"]) if facts else set()
    if facts and kind != "group":
        raise _not_a_store(name, "is a saved tree of arrays, which only ooc.save replaces")
    for entry in entries:
        if not (facts or is_array):
            is_group = metadata.get("node_type") == "group" or read(".zgroup")
            raise _not_a_store(
                name, "is a Zarr group" if is_group else "is a folder that is not a Zarr array"
            )
        if entry in (*METADATA_FILES, ".DS_Store") or entry in members:
            continue
        if facts or not _ARRAY_PARTS.fullmatch(entry):
            raise _not_a_store(name, f"holds {entry!r}, which is no part of the store")


def check_parents(name: str, parents: Iterable[tuple[str, Callable[[str], bytes | None]]]) -> None:
    """Refuse a place inside a store that would be wrong afterwards. The nearest parent comes first."""
    for depth, (parent, read) in enumerate(parents):
        metadata = parse_metadata(read("zarr.json"))
        if metadata.get("node_type") == "array" or read(".zarray"):
            raise ValueError(f"{name!r} lies inside the Zarr array {parent!r}. Choose another path.")
        if saved_tree(metadata):
            raise ValueError(
                f"{name!r} lies inside the saved tree {parent!r}, which changes only as a whole. "
                "Use ooc.save on the tree, or choose another path."
            )
        if metadata.get("consolidated_metadata") or read(".zmetadata"):
            raise ValueError(
                f"{name!r} lies in the group {parent!r}, whose consolidated metadata would not describe the "
                "new array. Store it elsewhere, or remove that metadata and consolidate again afterwards."
            )
        if depth == 0 and read(".zgroup"):
            raise ValueError(
                f"{name!r} lies in the Zarr v2 group {parent!r}, which would not see the Zarr v3 that ooc "
                "writes. Choose another path."
            )


def check_local(name: str, path: str, kind: Kind, overwrite: bool) -> None:
    """Raise unless a result may take the real path `path`, which the user spelled `name`."""
    parents = [parent for parent in Path(path).parents if parent.exists()]
    if parents and not parents[0].is_dir():
        raise NotADirectoryError(f"{name!r} cannot be made, because {str(parents[0])!r} is a file.")
    check_parents(name, ((str(parent), local_reader(parent)) for parent in parents))
    if os.path.lexists(path) and not overwrite:
        raise already_exists(name)
    if parents and not os.access(parents[0], os.W_OK | os.X_OK):
        raise PermissionError(f"{name!r} cannot be written, because {str(parents[0])!r} is read-only.")
    if not os.path.lexists(path):
        return
    if os.path.isdir(path):
        with os.scandir(path) as entries:
            check_folder(name, kind, (entry.name for entry in entries), local_reader(path))
        if os.path.ismount(path) or os.path.samefile(path, os.curdir):
            raise ValueError(f"{name!r} is a mount point or the working folder. Store to a path inside it.")
    elif not os.path.isfile(path):
        raise _not_a_store(name, "is neither a file nor a folder")
    else:
        with open(path, "rb") as file:
            start = file.read(10)
        # An empty file is what `tempfile` makes, and holds nothing to lose.
        if kind == "safetensors":
            if start and not is_safetensors(start):
                raise _not_a_store(name, "is a file that is not in the safetensors format")
        elif start and not start.startswith(b"\x93NUMPY"):
            raise _not_a_store(name, "is a file that is not a .npy array")
