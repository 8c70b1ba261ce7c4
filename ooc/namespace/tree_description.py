"""What a file records about a saved pytree, and how that is matched with the tree given as `like`."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import tree_util

from ooc.array import Array
from ooc.blocks.formats.zarr.metadata import METADATA
from ooc.interop.frameworks import Leaf, flatten, is_array

# What is recorded of one leaf. It has a "path", and either the name of its "array" or the type of its
# "setting". An array may be "weak", or the data of a "prng" key. A setting that JSON can hold has a "value".
LeafRecord = dict[str, Any]

RAW_KEY = "raw"
_MEMBER = re.compile(r"[\w-][\w.-]*", re.ASCII)
_LONGEST_NAME = 120
# Every opening of a store reads its description whole.
_LONGEST_TEXT = 2**16
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict}


def is_typed_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_raw_key(leaf: Any) -> bool:
    """Whether `leaf` is what `jax.random.PRNGKey` returns, which only its shape and type can tell."""
    return isinstance(leaf, jax.Array) and leaf.shape == (2,) and leaf.dtype == np.uint32


def _is_weak(leaf: Any) -> bool:
    """Whether `leaf` takes the type of what it meets in JAX, as a learning rate does with bfloat16."""
    if isinstance(leaf, Array):
        return leaf._weak
    return jax.typeof(leaf).weak_type if isinstance(leaf, jax.Array) else type(leaf) in (int, float, complex)


def dotted(place: tuple) -> str:
    """A leaf's name in a file, such as "layers.0.weight"."""
    return tree_util.keystr(place, simple=True, separator=".")


def traits(leaf: Leaf) -> LeafRecord:
    """What has to be recorded of a leaf, besides an array's values."""
    place, value, is_setting = leaf
    if is_setting:
        kept = _is_plain(value) and not (isinstance(value, str) and len(value) > _LONGEST_TEXT)
        return {"setting": type(value).__name__} | ({"value": value} if kept else {})
    if is_typed_key(value) or _is_raw_key(value):
        return {"prng": _key_kind(value, place) if is_typed_key(value) else RAW_KEY}
    return {"weak": True} if _is_weak(value) else {}


def describe(tree: Any, taken: Collection[str] = ()) -> tuple[Any, list[str]]:
    """The structure of `tree` as JSON, and the name of the group's member for each of its arrays."""
    leaves, structure = flatten(tree)
    # Some file systems ignore case.
    used = {name.lower() for name in (*taken, METADATA)}
    records = []
    for leaf in leaves:
        member = {} if leaf.is_setting else {"array": _member_name(leaf.place, used)}
        records.append(member | {"path": tree_util.keystr(leaf.place)} | traits(leaf))
    return _described(structure, iter(records)), [record["array"] for record in records if "array" in record]


def _member_name(place: tuple, used: set[str]) -> str:
    wanted = re.sub(r"[^\w.-]", "_", dotted(place), flags=re.ASCII)
    name = wanted = re.sub(r"^(\.|__)+", "", wanted[-_LONGEST_NAME:]) or "value"
    copies = 1
    while name.lower() in used:
        copies += 1
        name = f"{wanted}-{copies}"
    used.add(name.lower())
    return name


def _key_kind(key: jax.Array, place: tuple) -> str:
    if not isinstance(kind := jax.random.key_impl(key), str):
        raise TypeError(
            f"The key tree{tree_util.keystr(place)} has a custom generator. "
            "Save jax.random.key_data(key) instead."
        )
    return kind


def _described(structure: Any, records: Iterator[LeafRecord]) -> Any:
    if structure.node_data() is None:
        return next(records)
    kind, extra = structure.node_data()
    children = [_described(child, records) for child in structure.children()]
    if kind is type(None):
        return None
    if kind in (list, tuple):
        return {kind.__name__: children}
    if kind in (dict, OrderedDict, defaultdict):
        keys = list(extra[1] if kind is defaultdict else extra)
        if all(map(_is_plain, keys)):
            return {"ordered" if kind is OrderedDict else "dict": children, "keys": keys}
    return {"custom": children, "type": kind.__qualname__}


def _is_plain(key: Any) -> bool:
    """Whether JSON gives `key` back, given that a list stands for a tuple."""
    if type(key) is tuple:
        return all(map(_is_plain, key))
    return key is None or type(key) in (str, int, bool) or (type(key) is float and bool(np.isfinite(key)))


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def skeleton_of(description: Any, records: list[LeafRecord], customs: list[str]) -> Any:
    """The tree with each leaf's position in `records`, to which it is appended, in place of the leaf."""
    if description is None:
        return None
    if "setting" in description:
        if not isinstance(description["path"], str):
            raise ValueError(description)
        if "value" not in description:
            customs.append(str(description["setting"]))
        records.append(description)
        return len(records) - 1
    if "array" in description:
        if not _MEMBER.fullmatch(description["array"]) or not isinstance(description["path"], str):
            raise ValueError(description)
        records.append(description)
        return len(records) - 1
    (kind,) = {*_SEQUENCES, *_MAPPINGS, "custom"} & set(description)
    children = [skeleton_of(child, records, customs) for child in description[kind]]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](zip(map(_as_key, description["keys"]), children, strict=True))
    if kind == "custom":
        customs.append(str(description["type"]))
    return _SEQUENCES.get(kind, list)(children)


def filled(
    like: Any,
    name: str,
    records: Sequence[LeafRecord],
    path_of: Callable[[tuple], str],
    open_leaf: Callable[[LeafRecord], Any],
) -> Any:
    """`like` with the leaves that the file `name` has. A setting that the file lacks stays as it is."""
    leaves, structure = flatten(like)
    paths = [path_of(leaf.place) for leaf in leaves]
    if paths == [record["path"] for record in records]:
        # By position, since a custom node may give several leaves one path.
        found: list[LeafRecord] = list(records)
    else:
        saved = {record["path"]: record for record in records}
        found = [saved.get(path, {}) for path in paths]
    arrays = [record["path"] for record in records if "array" in record]
    for path, leaf, record in zip(paths, leaves, found, strict=True):
        if not {"array", "value"} & record.keys() and (
            is_array(leaf.value) or not (record or leaf.is_setting)
        ):
            raise ValueError(f"like has a leaf at {path} that {name!r} lacks. {_leaves_hint(arrays)}")
    used = [record["path"] for record in found if "array" in record]
    if sorted(used) != sorted(arrays):
        left = "".join(f" It has no place for {path}." for path in sorted(set(arrays) - set(used))[:1])
        raise ValueError(
            f"like has {len(used)} leaves and {name!r} has {len(arrays)}.{left} {_leaves_hint(arrays)}"
        )
    return structure.unflatten(
        open_leaf(record) if {"array", "value"} & record.keys() else leaf.value
        for leaf, record in zip(leaves, found, strict=True)
    )


def _leaves_hint(saved: Sequence[str]) -> str:
    listed = ", ".join(saved[:12]) + (", ..." if len(saved) > 12 else "")
    return f"Pass a tree with the structure that was saved, whose arrays are: {listed}"
