"""Write an equation that has no rule in terms of simpler ones, which have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ooc import compat
from ooc.bridge.equations import (
    Equation,
    bind,
    is_key,
    is_threefry,
    node_type,
    raw_data,
    values_of,
    with_keys,
)

# The primitives that move keys about without looking at them.
_KEY_MOVES = """
    broadcast_in_dim concatenate copy device_put dynamic_slice dynamic_update_slice gather name
    optimization_barrier pad reshape rev scatter select_n sharding_constraint slice split squeeze stack
    stop_gradient tile transpose unstack
"""


def expansion(equation: Equation) -> Any | None:
    """A jaxpr from the raw data of the equation's operands to that of its results, if there is one."""
    name = equation.primitive.name
    if name in _KEY_MOVES.split() and any(map(is_key, values_of(equation))):
        function = _word_by_word(equation)
    elif name == "call_hi_primitive" and not equation.effects:
        function = _on_raw_data(equation, compat.expanded(equation))
    elif name == "random_gamma" and is_threefry(equation.invars[0].aval):
        function = _on_raw_data(equation, lambda keys, a: [_gamma(keys, a, equation.params["log_space"])])
    else:
        return None
    specs = [jax.ShapeDtypeStruct(*node_type(x.aval), weak_type=x.aval.weak_type) for x in equation.invars]
    with equation.ctx.manager:
        return jax.make_jaxpr(function)(*specs)


def _word_by_word(equation: Equation) -> Callable[..., Any]:
    """The same move of each word of the keys."""
    given, made = ([-1 if is_key(x.aval) else None for x in xs] for xs in (equation.invars, equation.outvars))
    params = dict(equation.params)
    if is_key(params.get("fill_value")):
        params["fill_value"] = np.iinfo(np.uint32).max
    return jax.vmap(lambda *words: bind(equation, words, params), tuple(given), made)


def _on_raw_data(equation: Equation, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: raw_data(function(*with_keys(arrays, equation.invars)))


def _gamma(keys: jax.Array, a: jax.Array, log_space: bool) -> jax.Array:
    """Each element has a key of its own, and a loop of its own that rejects samples."""

    def split(key: jax.Array) -> jax.Array:
        return jax.random.split(key, a.shape[keys.ndim :])

    def draw(key: jax.Array, a: jax.Array) -> jax.Array:
        return compat.one_gamma_sample(key, a, log_space)

    return _mapped(draw, a.ndim)(_mapped(split, keys.ndim)(keys), a)


def _mapped(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    return jax.vmap(_mapped(function, axes - 1)) if axes else function
