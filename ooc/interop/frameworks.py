"""Which leaves of a model's pytree are arrays, as ooc sees it and as Equinox and Flax do."""

import functools
import gc
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType, UnionType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import tree_util

# They tell a parameter from a setting by `isinstance`, and have no way to register another type of array.
_ASK_BY_CLASS = ("equinox.", "flax.nnx.")
_JITTED = type(jax.jit(abs))
# What these refer to is part of the program, and comes back with the program.
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType, functools.partial, _JITTED)


class Leaf(NamedTuple):
    """One leaf of a pytree."""

    place: tuple
    value: Any
    # Whether it stays a Python value: a function, a string, or a number in an Equinox module.
    is_setting: bool


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def is_array(value: Any) -> bool:
    """Of any library. A dtype, and a class such as `numpy.float32`, have a `shape` too."""
    has_values = hasattr(value, "dtype") or hasattr(value, "__array__")
    return has_values and hasattr(value, "shape") and not isinstance(value, type)


def holds_arrays(setting: Any) -> bool:
    """Whether there is an array among an object's attributes, at any depth. Code is not looked into."""
    stack, seen = [setting], set()
    while stack:
        if id(value := stack.pop()) in seen or isinstance(value, _CODE):
            continue
        seen.add(id(value))
        if is_array(value) and not isinstance(value, np.generic):
            return True
        # The collector knows the parts of any container, and attributes in slots too.
        stack += gc.get_referents(value)
    return False


def flatten(tree: Any) -> tuple[list[Leaf], Any]:
    """The leaves of `tree`, and its structure."""
    pairs, structure = tree_util.tree_flatten_with_path(tree)
    in_module = _in_modules(tree) if any(is_number(value) for _, value in pairs) else [False] * len(pairs)
    return [
        Leaf(place, value, inside if is_number(value) else not is_array(value))
        for (place, value), inside in zip(pairs, in_module, strict=True)
    ], structure


def refuse_hidden_arrays(structure: Any, kind: type | UnionType, whose: str) -> None:
    """Raise TypeError if an array of this kind is in a tree's structure, where it would be passed over."""
    stack = [structure]
    while stack:
        part = stack.pop()
        stack += part.children()
        owner, static = part.node_data() or (object, None)
        if any(isinstance(x, kind) for x in _flat(static)):
            raise TypeError(
                f"{whose} holds a {owner.__name__} that keeps an array as a static attribute, and not as a "
                "leaf. In Flax's nnx, assign it as nnx.data(x), or in a variable such as nnx.Param(x)."
            )


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _in_modules(tree: Any) -> list[bool]:
    """For each leaf, whether it is in an Equinox module, whose code branches on its Python numbers."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    found: list[bool] = []
    for part in tree_util.tree_leaves(tree, is_leaf=lambda x: isinstance(x, module)):
        found += [True] * len(tree_util.tree_leaves(part)) if isinstance(part, module) else [False]
    return found


def class_shown_to(asker: FrameType, array: Any) -> type:
    """The `__class__` of a lazy array, which `isinstance` tries when the real type does not match.

    Equinox and Flax's nnx are told `numpy.ndarray`, or their filters would silently drop every parameter.
    Being a real subclass of that or of `jax.Array` would make NumPy and JAX look for a buffer in it.
    """
    if not str(asker.f_globals.get("__name__")).startswith(_ASK_BY_CLASS):
        return type(array)
    # Equinox asks NumPy whether a NumPy array's type is a float, and NumPy knows neither bfloat16 nor float8.
    return jax.Array if asker.f_code.co_name.startswith("is_inexact_array") else np.ndarray
