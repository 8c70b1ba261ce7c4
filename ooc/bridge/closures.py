"""Notice when something that a function refers to has changed, so that its trace is out of date."""

from __future__ import annotations

import collections
import dis
import functools
import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ooc.array import Array
from ooc.bridge.equations import is_library

# Past this many objects, tracing again is about as quick as looking.
_MOST_OBJECTS = 20_000
# The same holds for the checksum of an array of this many bytes.
_LARGEST_HASHED = 4 * 2**20
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic)


class Snapshot:
    """The values that `root` can reach through closures, globals, defaults, containers and attributes."""

    def __init__(self, root: Any) -> None:
        self.has_tracers = False
        # Their values are no part of the snapshot, and their places are.
        self.lazy_arrays: list[Array] = []
        # False if something was too large to look into, or can change unseen.
        self.complete = True
        self._facts: list[Any] = []
        # Holding the objects keeps their identities from being reused.
        self._seen: dict[int, tuple[int, Any]] = {}
        # The attributes that the user's code mentions, and the user's modules, where they may be looked up.
        self._names: dict[str, None] = {}
        self._modules: list[types.ModuleType] = []
        self._visit_all([root])
        looked_up: set[tuple[int, str]] = set()
        while new := [
            (module, name)
            for module in self._modules
            for name in self._names
            if name in vars(module) and (id(module), name) not in looked_up
        ]:
            looked_up.update((id(module), name) for module, name in new)
            self._visit_all([vars(module)[name] for module, name in new])

    def matches(self, other: Snapshot | None) -> bool:
        return other is not None and self.complete and other.complete and self._facts == other._facts

    def _visit_all(self, stack: list[Any]) -> None:
        while stack and len(self._facts) < _MOST_OBJECTS:
            value = stack.pop()
            if isinstance(value, _PLAIN):
                self._facts.append((type(value), repr(value)))
            elif id(value) in self._seen:
                self._facts.append(self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                fact, parts = self._look_into(value)
                before = len(stack)
                stack.extend(parts)
                self._facts.append((type(value), fact, len(stack) - before))
        self.complete &= not stack

    def _look_into(self, value: Any) -> tuple[Any, Iterable[Any]]:
        """What identifies `value` apart from its parts, and those parts."""
        if isinstance(value, np.ndarray):
            if value.nbytes >= _LARGEST_HASHED or value.dtype.hasobject:
                self.complete = False
                return None, ()
            return (value.shape, value.dtype, hashlib.sha1(value.tobytes()).digest()), ()
        if isinstance(value, jax.Array):
            self.has_tracers |= isinstance(value, jax.core.Tracer)
            return id(value), ()
        if isinstance(value, Array):
            self.lazy_arrays.append(value)
            return None, ()
        if hasattr(type(value), "__array__"):
            # What lies in another library can change unseen.
            self.complete &= isinstance(value, type)
            return id(value), ()
        if isinstance(value, dict | types.MappingProxyType):
            return None, [*value, *value.values()]
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            return None, value
        if isinstance(value, functools.partial):
            return None, [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return None, [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, types.BuiltinMethodType):
            return value.__name__, [value.__self__]
        if isinstance(value, property):
            return None, [value.fget]
        if isinstance(value, types.FunctionType):
            return value.__code__, list(self._function_parts(value))
        if isinstance(value, types.ModuleType):
            self._modules += [value] if is_users(value.__name__) else []
            return id(value), ()
        if isinstance(value, type):
            parts = [*vars(value).values(), *value.__bases__] if is_users(value.__module__) else []
            return id(value), parts
        return self._object(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        if is_ooc_jitted(function):
            yield function.__wrapped__  # type: ignore[attr-defined]
            return
        yield from map(contents_of, function.__closure__ or ())
        if not is_library(function.__code__.co_filename):
            self._names |= _names_in(function.__code__)[1]
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            yield from globals_of(function).values()

    def _object(self, value: Any) -> tuple[Any, Iterable[Any]]:
        kind = type(value)
        attributes = getattr(value, "__dict__", {})
        if kind.__module__.startswith(("jax", "logging", "threading")):
            # Their attributes are caches and locks, except for the functions that a transformation wraps.
            return id(value), [x for x in attributes.values() if callable(x)]
        slots = slots_of(value).values()
        return (None if attributes or slots else id(value)), [kind, *attributes, *attributes.values(), *slots]


def slots_of(value: Any) -> dict[str, Any]:
    return {
        name: getattr(value, name, None)
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base)
    }


def is_ooc_jitted(function: types.FunctionType) -> bool:
    """A function that wraps one, as `jax.grad` does, gets its attributes too, but not its closure."""
    traces = getattr(function, "_ooc_traces", None)
    return traces is not None and any(contents_of(cell) is traces for cell in function.__closure__ or ())


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        # The variable has not been assigned yet.
        return None


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function of the user's loads."""
    names = () if is_library(function.__code__.co_filename) else _names_in(function.__code__)[0]
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[dict[str, None], dict[str, None]]:
    """The globals that `code` loads, and all the names that it mentions."""
    loads = [i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    loaded, mentioned = dict.fromkeys(loads), dict.fromkeys(code.co_names)
    for inner in (_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)):
        loaded, mentioned = loaded | inner[0], mentioned | inner[1]
    return loaded, mentioned


def is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return not is_library(file) if file else module not in sys.builtin_module_names
