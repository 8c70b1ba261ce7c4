"""`x.at[index]` of a lazy array. JAX's own methods run under `ooc.jit`, so the meaning is theirs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ooc
from ooc import graph
from ooc.ops.movement import subscripts

# Stands for an index array in the part of a subscript that a trace depends on.
_ARRAY = "array"


class _AtCall(NamedTuple):
    """All of a call but its arrays, in a form that can be hashed, so that like calls share a trace."""

    method: str
    # For each item of the subscript: None, an ellipsis, a number, a slice's three bounds, or `_ARRAY`.
    pattern: tuple
    keywords: tuple[tuple[str, Any], ...]
    # Whether a value of 64 bits is narrowed, as JAX does outside its x64 mode.
    narrows: bool


def _update(method: str) -> Callable[..., Any]:
    def update(self: IndexedUpdate, values: Any, **keywords: Any) -> Any:
        return self._run(method, [values], keywords)

    update.__name__, update.__doc__ = method, f"See `jax.Array.at`, under `{method}`."
    return update


class At:
    """What `x.at` gives."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, subscript: Any) -> IndexedUpdate:
        return IndexedUpdate(self._array, subscript if isinstance(subscript, tuple) else (subscript,))


class IndexedUpdate:
    """What `x.at[index]` gives. Each method takes JAX's keywords, and returns a new lazy array."""

    def __init__(self, array: Any, items: tuple) -> None:
        self._array, self._items = array, [_item(item) for item in items]

    def get(self, **keywords: Any) -> Any:
        """See `jax.Array.at`, under `get`."""
        return self._run("get", [], keywords)

    def apply(self, func: Callable[[jax.Array], jax.Array], **keywords: Any) -> Any:
        """See `jax.Array.at`, under `apply`."""
        return self._run("apply", [], {"func": func, **keywords})

    set, add, subtract = _update("set"), _update("add"), _update("subtract")
    multiply, mul, divide = _update("multiply"), _update("multiply"), _update("divide")
    power, min, max = _update("power"), _update("min"), _update("max")

    def _run(self, method: str, values: Sequence[Any], keywords: dict[str, Any]) -> Any:
        x, items = self._array, self._items
        values = [np.asarray(value) if isinstance(value, list | tuple) else value for value in values]
        if masks := [item for item in items if _is_mask(item)]:
            _check_masks(x.shape, items)
        # A lone mask with one value for all needs no positions, and so no job to count them.
        by_choosing = len(masks) == len(items) == 1 and method != "get" and not any(map(np.ndim, values))
        items = [...] if by_choosing else [part for item in items for part in _positions(item)]
        # Outside x64 mode JAX would narrow an array of 64 bits, and could not count a huge one's elements.
        is_wide = jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
        narrows = not (is_wide or jax.config.jax_enable_x64)
        call = _AtCall(method, tuple(map(_pattern, items)), tuple(sorted(keywords.items())), narrows)
        arrays = [item for item in items if hasattr(item, "shape")]
        with jax.enable_x64(not narrows or x.size > np.iinfo(np.int32).max):
            return _jitted()(call, x, arrays, values, masks[0] if by_choosing else None)


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | int):
        return item
    indices = item if isinstance(item, ooc.Array) else subscripts.as_indices(_nodes(item))
    if indices.dtype == bool and not indices.ndim:
        return bool(ooc.asarray(item))
    return ooc.Array(indices) if isinstance(indices, graph.Node) else indices


def _nodes(item: Any) -> Any:
    return jax.tree.map(lambda x: x._node if isinstance(x, ooc.Array) else x, item)


def _is_mask(item: Any) -> bool:
    return hasattr(item, "shape") and item.dtype == bool


def _check_masks(shape: tuple[int, ...], items: Sequence[Any]) -> None:
    """Raise what NumPy does for a mask of the wrong shape. Other indices may be out of range."""
    kept = [x if x is None or x is ... or isinstance(x, bool) or _is_mask(x) else slice(None) for x in items]
    subscripts.parse(shape, tuple(map(_nodes, kept)))


def _positions(item: Any) -> Sequence[Any]:
    return np.nonzero(item) if _is_mask(item) else [item]


def _pattern(item: Any) -> Any:
    if isinstance(item, slice):
        return tuple(None if n is None else operator.index(n) for n in (item.start, item.stop, item.step))
    # True and 1 are equal as keys, and mean different things.
    return _ARRAY if hasattr(item, "shape") else str(item) if isinstance(item, bool) else item


def _in_jax(call: _AtCall, x: jax.Array, arrays: list, values: list, mask: jax.Array | None) -> jax.Array:
    remaining = iter(arrays)

    def item(pattern: Any) -> Any:
        if isinstance(pattern, str):
            return next(remaining) if pattern == _ARRAY else pattern == "True"
        return slice(*pattern) if isinstance(pattern, tuple) else pattern

    if call.narrows:
        with jax.enable_x64(False):
            types = [jax.dtypes.canonicalize_dtype(value.dtype) for value in values]
        values = [v if jax.typeof(v).weak_type else v.astype(t) for v, t in zip(values, types, strict=True)]
    indexed = x.at[tuple(map(item, call.pattern))]
    result = getattr(indexed, call.method)(*values, **dict(call.keywords))
    return result if mask is None else jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), result, x)


@functools.cache
def _jitted() -> Callable[..., Any]:
    return ooc.jit(_in_jax, static_argnums=0)
