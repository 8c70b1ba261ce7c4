"""Which leaves of a model's pytree are arrays, as ooc sees it and as Equinox and Flax do."""

import functools
import gc
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import tree_util

from ooc.blocks.dtypes import is_inexact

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
    dtype = array.dtype
    missed_by_numpy = is_inexact(dtype) and not np.issubdtype(dtype, np.inexact)
    if missed_by_numpy and asker.f_code.co_name.startswith("is_inexact_array"):
        raise TypeError(
            f"equinox.{asker.f_code.co_name} would not count a lazy array of {dtype} as a parameter. "
            "Filter inside the function given to ooc.jit, or by equinox.is_array."
        )
    return np.ndarray
