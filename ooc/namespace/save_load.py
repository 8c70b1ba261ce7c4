"""Save a pytree of arrays as one Zarr group, and load it again."""

import os
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
from jax import tree_util

from ooc import graph
from ooc.array import Array
from ooc.blocks.boxes import whole_box
from ooc.blocks.formats.registry import recognise
from ooc.blocks.formats.safetensors import ModelFile, usual_model
from ooc.blocks.formats.zarr.facts import check_tree, saved_tree
from ooc.blocks.formats.zarr.metadata import METADATA
from ooc.blocks.io.remote import Remote, is_url
from ooc.blocks.opening import locate, open_reader
from ooc.blocks.transactions.bucket_target import remote_reader
from ooc.blocks.transactions.commit import recover
from ooc.blocks.transactions.overwrite_rules import local_reader, parse_metadata
from ooc.errors import CorruptDataError
from ooc.graph import Node
from ooc.jobs.store import open_target, store_one, suffix_of
from ooc.jobs.store_job import write
from ooc.jobs.stored_result import StoredResult
from ooc.namespace.creation import asarray
from ooc.options import resolve

_MEMBER = re.compile(r"[\w-][\w.-]*", re.ASCII)
_LONGEST_NAME = 120
_ATTEMPTS = 20
_RAW_KEY = "raw"
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict}


def save(path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False, **options: Any) -> Any:
    """Write a pytree of arrays, scalars and PRNG keys to one Zarr group, all or nothing.

    Returns the tree with the stored arrays as its leaves.

    Args:
        path: A local path or a URL. One array saved to a `.npy` path gives a plain `.npy`.
        tree: Any pytree. Its lazy leaves share their passes, and may read the version that they replace.
        overwrite: Whether a saved tree or an array at `path` may be replaced.
        **options: Any option of `ooc.config`, such as `memory`, for this job alone.

    Example:
        >>> state = ooc.save("state.zarr", {"weights": np.ones(3), "step": 7})
        >>> state = ooc.save("state.zarr", {**state, "step": state["step"] + 1}, overwrite=True)
        >>> int(state["step"])
        8
    """
    resolved = resolve(options)
    leaves, structure = _flatten(tree)
    nodes = [_node(leaf, place) for place, leaf in leaves]
    if isinstance(path, str | bytes | os.PathLike) and suffix_of(path) == ".npy":
        if structure.node_data() is not None or _is_key(tree):
            raise ValueError(
                f"{os.fspath(path)!r} is a .npy file, which holds one plain array. "
                "Save a tree or a PRNG key to a .zarr path."
            )
        return Array(store_one(nodes[0], path, overwrite=overwrite, **options))
    target = open_target(path, overwrite, resolved, group=True)
    description, members = describe(tree, target.taken)
    target.facts = {"tree": description}
    stored = write(
        [target],
        [StoredResult(node, target, name) for node, name in zip(nodes, members, strict=True)],
        resolved,
    )
    return structure.unflatten(
        leaf if _is_key(leaf) or _is_raw_key(leaf) else Array(node, _weak=_is_weak(leaf))
        for (_, leaf), node in zip(leaves, stored, strict=True)
    )


def _flatten(tree: Any) -> tuple[list[tuple[tuple, Any]], Any]:
    return tree_util.tree_flatten_with_path(tree)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_raw_key(leaf: Any) -> bool:
    """Whether `leaf` is what `jax.random.PRNGKey` returns, which only its shape and type can tell."""
    return isinstance(leaf, jax.Array) and leaf.shape == (2,) and leaf.dtype == np.uint32


def _is_weak(leaf: Any) -> bool:
    """Whether `leaf` takes the type of what it meets in JAX, as a learning rate does with bfloat16."""
    if isinstance(leaf, Array):
        return leaf._weak
    return jax.typeof(leaf).weak_type if isinstance(leaf, jax.Array) else type(leaf) in (int, float, complex)


def _node(leaf: Any, place: tuple) -> Node:
    where = f"The leaf tree{tree_util.keystr(place)}"
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"{where} is being traced. Call ooc.save outside jax.jit, or use ooc.recorder.")
    if not (hasattr(leaf, "shape") or isinstance(leaf, int | float | complex)):
        raise TypeError(f"{where} is a {type(leaf).__name__}. ooc.save takes arrays, numbers and PRNG keys.")
    try:
        return asarray(np.asarray(jax.random.key_data(leaf)) if _is_key(leaf) else leaf)._node
    except TypeError as error:
        raise TypeError(f"{where} cannot be saved. {error}") from None


def describe(tree: Any, taken: Collection[str] = ()) -> tuple[Any, list[str]]:
    """The structure of `tree` as JSON, and the name of the group's member for each leaf."""
    leaves, structure = _flatten(tree)
    # Some file systems ignore case.
    used = {name.lower() for name in (*taken, METADATA)}
    entries = []
    for place, leaf in leaves:
        wanted = re.sub(r"[^\w.-]", "_", tree_util.keystr(place, simple=True, separator="."), flags=re.ASCII)
        name = wanted = re.sub(r"^(\.|__)+", "", wanted[-_LONGEST_NAME:]) or "value"
        copies = 1
        while name.lower() in used:
            copies += 1
            name = f"{wanted}-{copies}"
        used.add(name.lower())
        entry: dict[str, Any] = {"array": name, "path": tree_util.keystr(place)}
        if _is_key(leaf) or _is_raw_key(leaf):
            entry["prng"] = _key_kind(leaf, place) if _is_key(leaf) else _RAW_KEY
        elif _is_weak(leaf):
            entry["weak"] = True
        entries.append(entry)
    return _described(structure, iter(entries)), [entry["array"] for entry in entries]


def _key_kind(key: jax.Array, place: tuple) -> str:
    if not isinstance(kind := jax.random.key_impl(key), str):
        raise TypeError(
            f"The key tree{tree_util.keystr(place)} has a custom generator. "
            "Save jax.random.key_data(key) instead."
        )
    return kind


def _described(structure: Any, entries: Iterator[dict[str, Any]]) -> Any:
    if structure.node_data() is None:
        return next(entries)
    kind, extra = structure.node_data()
    children = [_described(child, entries) for child in structure.children()]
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


def load(path: str | os.PathLike[str], *, like: Any = None, storage_options: Any = None) -> Any:
    """The tree that `save` wrote, with lazy arrays as its leaves, and PRNG keys as keys.

    Args:
        path: What `save` or a recorder wrote. A single array opens as itself.
        like: A tree of the same structure, whose leaves are ignored. Dicts, lists, tuples and None
            restore without it. Anything else, such as an optax state, needs it.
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

    def open_leaf(entry: dict[str, Any]) -> Any:
        try:
            reader = open_reader(name, key=entry["array"], storage_options=storage_options)
        except KeyError:
            raise CorruptDataError(
                f"The saved tree {name!r} has lost its array {entry['array']!r}."
            ) from None
        if "prng" not in entry:
            return Array(graph.source(reader), _weak="weak" in entry)
        data = np.empty(reader.shape, reader.dtype)
        if data.size:
            reader.read(whole_box(data.shape), data)
        raw = jax.numpy.asarray(data)
        return raw if entry["prng"] == _RAW_KEY else jax.random.wrap_key_data(raw, impl=entry["prng"])

    root = read_root()
    if not root and (model := _model_at(name, storage_options)):
        return {key: Array(graph.source(model.member(key))) for key in model.keys("")}
    for _ in range(_ATTEMPTS):
        try:
            tree = _restored(name, root, like, open_leaf)
        except (OSError, ValueError):
            if read_root() == root:
                raise
        else:
            # Otherwise a save came between, and the leaves may be of two versions.
            if read_root() == root:
                return tree
        root = read_root()
    raise OSError(f"{name!r} kept being replaced while it was loaded. Try again, or load a copy.")


def _model_at(name: str, storage_options: Any) -> ModelFile | None:
    place = locate(name, None, storage_options)
    try:
        found = recognise(place)
    except FileNotFoundError:
        return usual_model(place)
    return found if isinstance(found, ModelFile) else None


def _restored(name: str, root: dict[str, Any], like: Any, open_leaf: Callable[[dict[str, Any]], Any]) -> Any:
    check_tree(root, repr(name))
    facts = saved_tree(root)
    if facts is None and root.get("node_type") == "group":
        raise ValueError(
            f"{name!r} is a Zarr group that ooc.save did not write. Use ooc.open(path, key=...)."
        )
    entries: list[dict[str, Any]] = []
    customs: list[str] = []
    try:
        if facts is None:
            entries, skeleton = [{"array": None, "path": ""}], 0
        else:
            skeleton = _skeleton(facts["tree"], entries, customs)
    except (LookupError, TypeError, ValueError, RecursionError):
        raise CorruptDataError(f"The description of the tree in {name!r} is malformed.") from None
    if like is None:
        if customs:
            raise ValueError(
                f"{name!r} holds {', '.join(dict.fromkeys(customs))}, which a file cannot rebuild. Pass "
                "like= with a tree of the same structure, or open one array with ooc.open(path, key=...)."
            )
        return tree_util.tree_map(lambda number: open_leaf(entries[number]), skeleton)
    leaves, structure = _flatten(like)
    wanted, saved = (
        [tree_util.keystr(place) for place, _ in leaves],
        {entry["path"]: entry for entry in entries},
    )
    if wanted != [entry["path"] for entry in entries]:
        if extra := [place for place in wanted if place not in saved]:
            raise ValueError(f"like has a leaf at tree{extra[0]} that {name!r} lacks. {_leaves_hint(saved)}")
        if len(set(wanted)) != len(entries) or len(wanted) != len(entries):
            raise ValueError(
                f"like has {len(wanted)} leaves and {name!r} has {len(entries)}. {_leaves_hint(saved)}"
            )
        entries = [saved[place] for place in wanted]
    return structure.unflatten(map(open_leaf, entries))


def _leaves_hint(saved: Collection[str]) -> str:
    listed = ", ".join(f"tree{place}" for place in list(saved)[:12]) + (", ..." if len(saved) > 12 else "")
    return f"Pass a tree with the structure that was saved, whose leaves are: {listed}"


def _skeleton(description: Any, entries: list[dict[str, Any]], customs: list[str]) -> Any:
    """The tree with each leaf's position in `entries`, to which it is appended, in place of the leaf."""
    if description is None:
        return None
    if "array" in description:
        if not _MEMBER.fullmatch(description["array"]) or not isinstance(description["path"], str):
            raise ValueError(description)
        entries.append(description)
        return len(entries) - 1
    (kind,) = {*_SEQUENCES, *_MAPPINGS, "custom"} & set(description)
    children = [_skeleton(child, entries, customs) for child in description[kind]]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](zip(map(_as_key, description["keys"]), children, strict=True))
    if kind == "custom":
        customs.append(str(description["type"]))
    return _SEQUENCES.get(kind, list)(children)
