"""Save a pytree of arrays as one Zarr group or safetensors file, and load it again."""

import collections
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import tree_util

from ooc import graph
from ooc.array import Array
from ooc.blocks.boxes import whole_box
from ooc.blocks.formats.registry import recognise
from ooc.blocks.formats.safetensors import ModelFile, usual_model
from ooc.blocks.formats.safetensors_sink import lay_out
from ooc.blocks.formats.zarr.facts import check_tree, saved_tree
from ooc.blocks.formats.zarr.metadata import METADATA
from ooc.blocks.io.remote import Remote, is_url
from ooc.blocks.opening import locate, open_reader
from ooc.blocks.reader import Reader
from ooc.blocks.transactions.bucket_target import remote_reader
from ooc.blocks.transactions.commit import recover
from ooc.blocks.transactions.overwrite_rules import local_reader, parse_metadata
from ooc.blocks.transactions.targets import Target
from ooc.blocks.transactions.tensor_target import TensorTarget
from ooc.errors import CorruptDataError
from ooc.graph import Node
from ooc.interop.frameworks import Leaf, flatten, holds_arrays, refuse_hidden_arrays
from ooc.jobs.store import open_target, store_one, suffix_of, target_name
from ooc.jobs.store_job import write
from ooc.jobs.stored_result import StoredResult
from ooc.namespace.creation import asarray
from ooc.namespace.tree_description import (
    RAW_KEY,
    LeafRecord,
    describe,
    dotted,
    filled,
    is_typed_key,
    skeleton_of,
    traits,
)
from ooc.options import resolve

_ATTEMPTS = 20


def save(path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False, **options: Any) -> Any:
    """Write a pytree of arrays, scalars and PRNG keys to one Zarr group or safetensors file, all or nothing.

    Returns the tree with the stored arrays as its leaves. Other leaves, such as functions, stay as they are.

    Args:
        path: A local path or a URL. A local `.safetensors` path gives that format, with tensors named like
            "layers.0.weight". One array saved to a `.npy` path gives a plain `.npy`.
        tree: Any pytree. Its lazy leaves share their passes, and may read the version that they replace.
        overwrite: Whether a saved tree or an array at `path` may be replaced.
        **options: Any option of `ooc.config`, such as `memory`, for this job alone.

    Example:
        >>> state = ooc.save("state.zarr", {"weights": np.ones(3), "step": 7})
        >>> state = ooc.save("state.zarr", {**state, "step": state["step"] + 1}, overwrite=True)
        >>> int(state["step"])
        8
    """
    resolved, name = resolve(options), target_name(path, overwrite)
    leaves, structure = flatten(tree)
    refuse_hidden_arrays(structure, Array | jax.core.Tracer, "The tree to save")
    nodes = [node for node in map(_node, leaves) if node is not None]
    if suffix_of(name) == ".npy":
        if structure.node_data() is not None or is_typed_key(tree) or not nodes:
            raise ValueError(
                f"{name!r} is a .npy file, which holds one plain array. "
                "Save a tree or a PRNG key to a .zarr path."
            )
        return Array(store_one(nodes[0], path, overwrite=overwrite, **options))
    if suffix_of(name) == ".safetensors":
        target, members = _tensor_target(name, leaves, nodes, overwrite)
    else:
        target = open_target(path, overwrite, resolved, group=True)
        description, members = describe(tree, target.taken)
        target.facts = {"tree": description}
    results = [StoredResult(node, target, member) for node, member in zip(nodes, members, strict=True)]
    stored = iter(write([target], results, resolved))

    def returned(leaf: Leaf) -> Any:
        if leaf.is_setting:
            return leaf.value
        node, found = next(stored), traits(leaf)
        return leaf.value if "prng" in found else Array(node, _weak="weak" in found)

    return structure.unflatten(map(returned, leaves))


def _node(leaf: Leaf) -> Node | None:
    """None for a setting."""
    place, value, is_setting = leaf
    where = f"The leaf tree{tree_util.keystr(place)}"
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{where} is being traced. Call ooc.save outside jax.jit, or use ooc.recorder.")
    if is_setting:
        if holds_arrays(value):
            raise TypeError(
                f"{where} is a {type(value).__name__}, which is no pytree, so the arrays in it would not be "
                "saved. Keep arrays in dicts, lists or tuples, or register the class with jax.tree_util."
            )
        return None
    try:
        return asarray(np.asarray(jax.random.key_data(value)) if is_typed_key(value) else value)._node
    except TypeError as error:
        raise TypeError(f"{where} cannot be saved. {error}") from None


def _tensor_name(place: tuple) -> str:
    return dotted(place) or "value"


def _tensor_target(
    name: str, leaves: Sequence[Leaf], nodes: Sequence[Node], overwrite: bool
) -> tuple[Target, list[str]]:
    """The target for a safetensors file, and the name in it of each array."""
    names = [_tensor_name(leaf.place) for leaf in leaves]
    if repeated := [each for each, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"Several leaves would have the name {repeated[0]!r} in {name!r}. "
            "Rename one, or save to a .zarr path."
        )
    members = [each for each, leaf in zip(names, leaves, strict=True) if not leaf.is_setting]
    notes = {each: found for each, leaf in zip(names, leaves, strict=True) if (found := traits(leaf))}
    tensors = {member: (node.shape, node.dtype) for member, node in zip(members, nodes, strict=True)}
    return TensorTarget(name, lay_out(tensors, json.dumps(notes) if notes else None), overwrite), members


def load(path: str | os.PathLike[str], *, like: Any = None, storage_options: Any = None) -> Any:
    """The tree that `save` wrote, or a model's tensors, with lazy arrays as leaves, and PRNG keys as keys.

    Args:
        path: What `save` or a recorder wrote. A safetensors file, a sharded model's index or a model's
            folder gives a dict from each tensor's name to its array. Any other single array opens as itself.
        like: A tree of the same structure. Dicts, lists, tuples and None restore from Zarr without it.
            Anything else, such as an optax state, needs it. Of its leaves, only those that a file cannot
            hold are used, such as functions.
        storage_options: Credentials and settings for a URL.

    Example:
        >>> saved = ooc.save("state.zarr", {"weights": [np.ones(3)], "step": 7})
        >>> ooc.load("state.zarr")["weights"][0].compute()
        array([1., 1., 1.])
    """
    name = os.fsdecode(path).removeprefix("file://")
    storage_options = resolve({"storage_options": storage_options}).storage_options

    def read_root() -> dict[str, Any]:
        if is_url(name):
            return parse_metadata(remote_reader(Remote(name, storage_options))(METADATA))
        recover(local := os.path.expanduser(name))
        return parse_metadata(local_reader(local)(METADATA))

    def member(key: str | None) -> Reader:
        try:
            return open_reader(name, key=key, storage_options=storage_options)
        except KeyError:
            raise CorruptDataError(f"The saved tree {name!r} has lost its array {key!r}.") from None

    root = read_root()
    if not root and (model := _model_at(name, storage_options)):
        return _tensors(name, model, like)
    for _ in range(_ATTEMPTS):
        try:
            tree = _restored(name, root, like, functools.partial(_opened, member))
        except (OSError, ValueError):
            if read_root() == root:
                raise
        else:
            # Otherwise a save came between, and the leaves may be of two versions.
            if read_root() == root:
                return tree
        root = read_root()
    raise OSError(f"{name!r} kept being replaced while it was loaded. Try again, or load a copy.")


def _opened(member: Callable[[Any], Any], record: LeafRecord) -> Any:
    """The leaf that `record` describes. `member` gives the reader of an array by its name."""
    if "array" not in record:
        return record["value"]
    reader = member(record["array"])
    if "prng" not in record:
        return Array(graph.source(reader), _weak="weak" in record)
    data = np.empty(reader.shape, reader.dtype)
    if data.size:
        reader.read(whole_box(data.shape), data)
    raw = jax.numpy.asarray(data)
    return raw if record["prng"] == RAW_KEY else jax.random.wrap_key_data(raw, impl=record["prng"])


def _model_at(name: str, storage_options: Any) -> ModelFile | None:
    place = locate(name, None, storage_options)
    try:
        found = recognise(place)
    except FileNotFoundError:
        return usual_model(place)
    return found if isinstance(found, ModelFile) else None


def _tensors(name: str, model: ModelFile, like: Any) -> Any:
    notes = parse_metadata(str(model.notes).encode())
    notes = {key: note for key, note in notes.items() if isinstance(note, dict) and "array" not in note}
    tensors = {key: notes.get(key, {}) | {"array": key, "path": key} for key in model.keys("")}
    open_leaf = functools.partial(_opened, model.open)
    if like is None:
        return {key: open_leaf(record) for key, record in tensors.items()}
    settings = {key: note | {"path": key} for key, note in notes.items() if "setting" in note}
    return filled(like, name, list((settings | tensors).values()), _tensor_name, open_leaf)


def _restored(name: str, root: dict[str, Any], like: Any, open_leaf: Callable[[LeafRecord], Any]) -> Any:
    check_tree(root, repr(name))
    facts = saved_tree(root)
    if facts is None and root.get("node_type") == "group":
        raise ValueError(
            f"{name!r} is a Zarr group that ooc.save did not write. Use ooc.open(path, key=...)."
        )
    records: list[LeafRecord] = []
    customs: list[str] = []
    try:
        if facts is None:
            records, skeleton = [{"array": None, "path": ""}], 0
        else:
            skeleton = skeleton_of(facts["tree"], records, customs)
    except (LookupError, TypeError, ValueError, RecursionError):
        raise CorruptDataError(f"The description of the tree in {name!r} is malformed.") from None
    if like is None:
        if customs:
            raise ValueError(
                f"{name!r} holds {', '.join(dict.fromkeys(customs))}, which a file cannot rebuild. Pass "
                "like= with a tree of the same structure, or open one array with ooc.open(path, key=...)."
            )
        return tree_util.tree_map(lambda number: open_leaf(records[number]), skeleton)
    return filled(like, name, records, tree_util.keystr, open_leaf)
