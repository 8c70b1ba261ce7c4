"""Copy a function with tracers in place of the lazy arrays that it closes over."""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import tree_util

from ooc.bridge.closures import contents_of, globals_of, is_ooc_jitted, is_users, slots_of

_JITTED = type(jax.jit(abs))

# The parts of a value, and a function that makes its like from other parts.
Opened = tuple[Sequence[Any], Callable[[list[Any]], Any]]


def with_replaced(root: Any, replacements: Mapping[int, Any]) -> Any:
    """`root` with other objects in place of those with these identities.

    Only what leads to one of them is copied. Nothing is changed in place, since other threads may use it.
    """
    done = dict(replacements)
    # Holding the objects keeps their identities from being reused.
    held = []

    def replaced(value: Any) -> Any:
        if id(value) not in done:
            held.append(value)
            # A way back to the value, as from a function that calls itself, finds the original.
            done[id(value)] = value
            parts, assemble = _opened(value)
            if not all(map(operator.is_, new := list(map(replaced, parts)), parts)):
                done[id(value)] = assemble(new)
        return done[id(value)]

    return replaced(root)


def _opened(value: Any) -> Opened:
    kind = type(value)
    if kind is _JITTED or (kind is types.FunctionType and is_ooc_jitted(value)):
        # Inside a trace, a jitted function does what the plain one does.
        return [value.__wrapped__], lambda parts: parts[0]
    if kind is types.FunctionType:
        return _function(value)
    if kind is types.MethodType:
        return [value.__func__, value.__self__], lambda parts: types.MethodType(*parts)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords], lambda parts: kind(parts[0], *parts[1], **parts[2])
    if kind is dict:
        # As a pytree it would need keys that can be sorted, and would come back in their order.
        return list(value.values()), lambda parts: dict(zip(value, parts, strict=True))
    if tree_util.is_tree_node(kind) or isinstance(value, tuple):
        children, structure = tree_util.tree_flatten(value, is_leaf=lambda x: x is not value)
        return children, functools.partial(tree_util.tree_unflatten, structure)
    if not isinstance(value, type) and (kind is types.SimpleNamespace or is_users(kind.__module__)):
        attributes = {**getattr(value, "__dict__", {}), **slots_of(value)}
        return list(attributes.values()), functools.partial(_with_attributes, value, attributes)
    return [], lambda parts: value


def _with_attributes(value: Any, attributes: dict[str, Any], parts: list[Any]) -> Any:
    twin = copy.copy(value)
    for (name, old), new in zip(attributes.items(), parts, strict=True):
        if new is not old:
            # Past the guard of a frozen class.
            object.__setattr__(twin, name, new)
    return twin


def _function(function: types.FunctionType) -> Opened:
    cells, named = function.__closure__ or (), globals_of(function)
    contents = list(map(contents_of, cells))

    def assemble(parts: list[Any]) -> types.FunctionType:
        new_named, attributes, defaults, keyword_defaults, *new_contents = parts
        # What is unchanged stays shared, so that assignments to it are seen by both functions.
        closure = tuple(
            cell if new is old else types.CellType(new)
            for cell, old, new in zip(cells, contents, new_contents, strict=True)
        )
        scope = function.__globals__ if new_named is named else function.__globals__ | new_named
        twin = types.FunctionType(function.__code__, scope, function.__name__, defaults, closure)
        twin.__kwdefaults__ = keyword_defaults
        vars(twin).update(attributes)
        return twin

    return [named, vars(function), function.__defaults__, function.__kwdefaults__, *contents], assemble
