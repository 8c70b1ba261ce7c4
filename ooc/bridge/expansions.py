"""Write an equation that has no rule in terms of simpler ones, which have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from ooc import compat
from ooc.bridge.equations import Equation, bind, is_key, is_threefry, node_type, values_of

# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    **dict.fromkeys(("call", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    **dict.fromkeys(("composite", "eval_jaxpr", "jit", "remat2", "xla_metadata_call"), "jaxpr"),
    "custom_vmap_call": "call",
}
# The primitives that move keys about without looking at them.
_KEY_MOVES = """
    broadcast_in_dim concatenate copy device_put dynamic_slice dynamic_update_slice gather name
    optimization_barrier pad reshape rev scatter select_n sharding_constraint slice split squeeze stack
    stop_gradient tile transpose unstack
"""


def body(equation: Equation) -> Any | None:
    """The jaxpr that the equation stands for, if there is one."""
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return params.get(CALLS[name], params.get("call_jaxpr"))
    function: Callable[..., Any]
    if name == "call_hi_primitive" and not equation.effects:
        function = compat.expanded(equation)
    elif name == "custom_linear_solve":
        function = _solver(equation)
    elif name == "random_gamma" and is_threefry(equation.invars[0].aval):
        function = _gamma(params["log_space"])
    elif name == "random_poisson":
        function = compat.poisson_sampler(params["dtype"])
    else:
        return None
    return _traced(equation, function, lambda aval: (aval.shape, aval.dtype))


def expansion(equation: Equation) -> Any | None:
    """A jaxpr that gives the nodes of the equation's results, and that is easier to tile."""
    name = equation.primitive.name
    if name in _KEY_MOVES.split() and any(map(is_key, values_of(equation))):
        return _traced(equation, _word_by_word(equation), node_type)
    if name == "fft" and len(equation.params["fft_lengths"]) > 1:
        return _traced(equation, _axis_by_axis(**equation.params), node_type)
    return body(equation)


def _traced(equation: Equation, function: Callable[..., Any], type_of: Callable[[Any], tuple]) -> Any:
    specs = [jax.ShapeDtypeStruct(*type_of(x.aval), weak_type=x.aval.weak_type) for x in equation.invars]
    with equation.ctx.manager:
        return jax.make_jaxpr(function)(*specs)


def _word_by_word(equation: Equation) -> Callable[..., Any]:
    """The same move of each word of the keys."""
    given, made = ([-1 if is_key(x.aval) else None for x in xs] for xs in (equation.invars, equation.outvars))
    params = dict(equation.params)
    if is_key(params.get("fill_value")):
        params["fill_value"] = np.iinfo(np.uint32).max
    return jax.vmap(lambda *words: bind(equation, words, params), tuple(given), made)


def _solver(equation: Equation) -> Callable[..., Any]:
    """Operands are the constants of four jaxprs, of which only `solve` runs, and the right-hand side."""
    counts, solve = equation.params["const_lengths"], equation.params["jaxprs"].solve
    start = counts.matvec + counts.vecmat
    function = jax.extend.core.jaxpr_as_fun(solve)
    return lambda *operands: function(*operands[start : start + counts.solve], *operands[sum(counts) :])


def _axis_by_axis(fft_type: lax.FftType, fft_lengths: tuple[int, ...]) -> Callable[..., Any]:
    """A transform over several axes as one over each, so that only one line has to fit."""
    inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)

    def transform(x: jax.Array) -> jax.Array:
        x = x if inverse else lax.fft(x, fft_type, fft_lengths[-1:])
        for axis in range(-len(fft_lengths), -1):
            kind = lax.FftType.IFFT if inverse else lax.FftType.FFT
            x = lax.fft(x.swapaxes(axis, -1), kind, (fft_lengths[axis],)).swapaxes(axis, -1)
        return lax.fft(x, fft_type, fft_lengths[-1:]) if inverse else x

    return transform


def _gamma(log_space: bool) -> Callable[..., Any]:
    """Each element has a key of its own, and a loop of its own that rejects samples."""

    def draw(key: jax.Array, a: jax.Array) -> jax.Array:
        return compat.one_gamma_sample(key, a, log_space)

    def samples(keys: jax.Array, a: jax.Array) -> jax.Array:
        split = _mapped(lambda key: jax.random.split(key, a.shape[keys.ndim :]), keys.ndim)
        return _mapped(draw, a.ndim)(split(keys), a)

    return samples


def _mapped(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    return jax.vmap(_mapped(function, axes - 1)) if axes else function
