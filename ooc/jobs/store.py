"""Check the arguments of `store`, and turn them into targets and results."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ooc.blocks.dtypes import BEYOND_NUMPY
from ooc.blocks.formats.registry import file_suffixes
from ooc.blocks.formats.zarr.compressors import codec_metadata
from ooc.blocks.formats.zarr.encoding import checked_grid
from ooc.blocks.formats.zarr.metadata import find_document, stored_dimension_names
from ooc.blocks.io import space
from ooc.blocks.io.places import place_of
from ooc.blocks.io.remote import is_url
from ooc.blocks.transactions.bucket_target import BucketTarget
from ooc.blocks.transactions.overwrite_rules import Kind
from ooc.blocks.transactions.targets import LocalTarget, Target
from ooc.blocks.workspaces.scratch import checked_scratch
from ooc.graph import Node
from ooc.jobs.store_job import write
from ooc.jobs.stored_result import StoredResult
from ooc.options import Options, resolve


def store_one(
    node: Node,
    path: str | os.PathLike[str],
    *,
    chunks: Any = None,
    shards: Any = None,
    compressor: Any = None,
    dimension_names: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> Node:
    """Write `node` as Zarr v3, or as `.npy` by suffix, and return it opened."""
    resolved = resolve(options)
    target = open_target(path, overwrite, resolved)
    if dimension_names is not None:
        dimension_names = _distinct(_checked_names(dimension_names, node.ndim))
    elif overwrite:
        dimension_names = _present_names(target, node.ndim, resolved)
    return write([target], [_result(node, target, chunks, shards, compressor, dimension_names)], resolved)[0]


def store_many(arrays: Mapping[Any, Node], *, overwrite: bool = False, **options: Any) -> dict[Any, Node]:
    """Write several arrays in shared passes. Each target is replaced whole, one after another."""
    resolved = resolve(options)
    targets = [open_target(path, overwrite, resolved) for path in arrays]
    ordered = sorted(targets, key=lambda target: f"{target.location}/")
    for first, second in itertools.pairwise(ordered):
        if f"{second.location}/".startswith(f"{first.location}/"):
            raise ValueError(
                f"The targets {first.name!r} and {second.name!r} overlap. Give each its own path."
            )
    results = [
        _result(node, target, names=_present_names(target, node.ndim, resolved) if overwrite else None)
        for node, target in zip(arrays.values(), targets, strict=True)
    ]
    return dict(zip(arrays, write(targets, results, resolved), strict=True)) if arrays else {}


def target_name(path: Any, overwrite: bool) -> str:
    """`path` as text, once both arguments have been checked."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"The target must be a path or a URL, not {type(path).__name__}.")
    if overwrite not in (True, False):
        raise TypeError(f"overwrite={overwrite!r} is not a switch. Pass True or False.")
    name = os.fsdecode(path).removeprefix("file://")
    if not name:
        raise ValueError("The target's path is empty. Pass one such as 'result.zarr'.")
    return name


def open_target(path: Any, overwrite: bool, options: Options, *, group: bool = False) -> Target:
    """The transaction for `path`, not yet entered. Raises if the path cannot be written."""
    name = target_name(path, overwrite)
    if (suffix := suffix_of(name)) == ".safetensors":
        raise ValueError(
            f"{name!r} ends in {suffix}, a format that holds named arrays. "
            "Use ooc.save(path, {'name': array}), or store to .zarr or .npy."
        )
    if suffix != ".npy" and suffix in file_suffixes():
        # A Zarr folder with the suffix of another format would only mislead.
        raise ValueError(f"{name!r} ends in {suffix}, a format that ooc does not write. Use .zarr or .npy.")
    kind: Kind = "group" if group else "npy" if suffix == ".npy" else "array"
    if is_url(name):
        return BucketTarget(name, kind, overwrite, options.storage_options, _local_scratch(options))
    return LocalTarget(name, kind, overwrite)


def _local_scratch(options: Options) -> str | None:
    if options.scratch is not None:
        return None if is_url(options.scratch) else checked_scratch(options.scratch, None)
    try:
        return space.default_scratch()
    except OSError:
        return None


def suffix_of(path: Any) -> str:
    return os.path.splitext(os.fsdecode(path).rstrip("/"))[1].lower()


def _result(
    node: Node,
    target: Target,
    chunks: Any = None,
    shards: Any = None,
    compressor: Any = None,
    names: Any = None,
) -> StoredResult:
    codec = codec_metadata(compressor, node.dtype)
    if target.kind == "npy":
        if not (chunks is None and shards is None and codec is None and names is None):
            raise ValueError(
                f"{target.name!r} is a .npy file, which has no chunks, shards, compressor or dimension "
                "names. Leave them out, or store to a .zarr path."
            )
        if node.dtype in BEYOND_NUMPY:
            raise TypeError(
                f"{target.name!r} is a .npy file, which cannot hold {node.dtype}. "
                "Store to a .zarr path, or convert with astype(np.float32)."
            )
        return StoredResult(node, target)
    chunks, shards = checked_grid(node.shape, node.dtype, chunks, shards, bool(codec))
    return StoredResult(node, target, None, chunks, shards, codec, names)


def _checked_names(given: Any, ndim: int) -> tuple[str | None, ...]:
    advice = f"Pass a name, or None, for each of the array's {ndim} axes, in their order."
    ordered = isinstance(given, Iterable) and not isinstance(given, set | frozenset)
    names = (given,) if isinstance(given, str) or not ordered else tuple(given)
    if not all(isinstance(name, str | None) for name in names):
        raise TypeError(f"dimension_names={given!r} is not a sequence of names. {advice}")
    if len(names) != ndim:
        raise ValueError(f"dimension_names={given!r} does not fit the array. {advice}")
    return names


def _distinct(names: tuple[str | None, ...]) -> tuple[str | None, ...]:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(
            f"dimension_names={names!r} has {repeated[0]!r} more than once, and TensorStore would not open "
            "the store. Give each axis a name of its own."
        )
    return names


def _present_names(target: Target, ndim: int, options: Options) -> tuple[str | None, ...] | None:
    """Those of the array being replaced, if they fit. Without them xarray would not open its dataset."""
    if target.kind == "npy":
        return None
    place = place_of(target.location, options.storage_options)
    try:
        document = find_document(place)
        names = stored_dimension_names(place, document) if document else None
        return None if names is None else _checked_names(names, ndim)
    except (TypeError, ValueError, PermissionError):
        # Another rank, or metadata that is damaged or absent. None of them stands in an overwrite's way.
        return None
