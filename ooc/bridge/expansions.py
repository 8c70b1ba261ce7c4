"""Write an equation that has no rule in terms of simpler ones, which have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from ooc import compat
from ooc.bridge.axis_labels import has_labels
from ooc.bridge.equations import Equation, bind, is_key, is_threefry, nested, node_type, values_of

# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    **dict.fromkeys(("call", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    **dict.fromkeys(("composite", "eval_jaxpr", "jit", "remat2", "xla_metadata_call"), "jaxpr"),
    "custom_vmap_call": "call",
    "linear_call": "callee",
    "remat_opt": "fwd_jaxpr",
}
# So many elements are reduced at a time by a function that ooc does not know.
_GROUP = 128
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
    elif name == "ragged_dot_general":
        function = compat.ragged_product(params)
    elif name == "random_poisson":
        function = compat.poisson_sampler(params["dtype"])
    else:
        return _as_it_runs_eagerly(equation)
    return _traced(equation, function, lambda aval: (aval.shape, aval.dtype))


def expansion(equation: Equation) -> Any | None:
    """A jaxpr that gives the nodes of the equation's results, and that is easier to tile."""
    name = equation.primitive.name
    if name in _KEY_MOVES.split() and any(map(is_key, values_of(equation))):
        return _traced(equation, _word_by_word(equation), node_type)
    if name == "fft" and len(equation.params["fft_lengths"]) > 1:
        return _traced(equation, _axis_by_axis(**equation.params), node_type)
    if name == "approx_top_k":
        return _traced(equation, _exact_top_k(equation), node_type)
    if name == "reduce" and equation.invars[0].aval.size > 2 * _GROUP * equation.outvars[0].aval.size:
        return _traced(equation, _group_by_group(equation), node_type)
    if name == "scatter" and _applies_a_function(equation):
        return _traced(equation, _once_for_each_naming(equation), node_type)
    return body(equation)


def _traced(equation: Equation, function: Callable[..., Any], type_of: Callable[[Any], tuple]) -> Any:
    specs = [jax.ShapeDtypeStruct(*type_of(x.aval), weak_type=x.aval.weak_type) for x in equation.invars]
    with equation.ctx.manager:
        return jax.make_jaxpr(function)(*specs)


def _as_it_runs_eagerly(equation: Equation) -> Any | None:
    """Outside `jit`, many primitives run as plain JAX, such as `psum` under `vmap` and those of Equinox."""
    primitive, params, avals = equation.primitive, equation.params, values_of(equation)
    on_arrays = all(isinstance(x, jax.core.ShapedArray) and not is_key(x) for x in avals)
    # A callback must never be called with tracers.
    holds_code = any(callable(x) and not isinstance(x, type) for x in params.values())
    if has_labels(equation) or not (on_arrays and equation.invars) or equation.effects or holds_code:
        return None
    if next(nested(equation), None):
        return None
    try:
        closed = _traced(equation, functools.partial(primitive.impl, **params), node_type)
    except Exception:
        # It is other people's code, which may want real values and may say so in any way.
        return None
    if list(map(node_type, closed.out_avals)) != [node_type(x.aval) for x in equation.outvars]:
        return None
    # Most of JAX's own primitives only compile themselves.
    inner = (e for outer in closed.eqns for e in (outer, *nested(outer)))
    return None if any(e.primitive is primitive for e in inner) else closed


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
    function = jaxpr_as_fun(solve)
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


def _exact_top_k(equation: Equation) -> Callable[..., Any]:
    """As JAX does it everywhere but on a TPU."""
    axis = equation.params["reduction_dimension"] % equation.invars[0].aval.ndim
    sign = 1 if equation.params["is_max_k"] else -1

    def search(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        best, positions = lax.top_k(sign * x, equation.outvars[0].aval.shape[axis], axis=axis)
        return sign * best, positions

    return search


def _group_by_group(equation: Equation) -> Callable[..., Any]:
    """A reduction by any function, first within groups, which are a batch axis, and then over them."""
    axes, count = equation.params["dimensions"], len(equation.outvars)
    kept = equation.outvars[0].aval.shape

    def grouped(x: jax.Array, identity: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, -1)
        x = lax.pad(x, identity, [*[(0, 0, 0)] * len(kept), (0, -x.shape[-1] % _GROUP, 0)])
        return x.reshape(*kept, -1, _GROUP)

    def reduce(*operands: jax.Array) -> list[jax.Array]:
        values, identities = list(map(grouped, operands[:count], operands[count:])), operands[count:]
        for axis in (len(kept) + 1, len(kept)):
            values = bind(equation, [*values, *identities], equation.params | {"dimensions": (axis,)})
        return values

    return reduce


def _applies_a_function(equation: Equation) -> bool:
    """Whether a scatter's function ignores the update, as that of `x.at[...].apply` does."""
    if (jaxpr := equation.params["update_jaxpr"]) is None:
        return False
    read = [*jaxpr.outvars, *(atom for inner in jaxpr.eqns for atom in inner.invars)]
    return not any(atom is jaxpr.invars[1] for atom in read)


def _once_for_each_naming(equation: Equation) -> Callable[..., Any]:
    """Count how often each element is named, and apply the function to it as often."""
    p = equation.params

    def on_one(x: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(p["update_jaxpr"], p["update_consts"], x, x)[0]

    def apply(x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        zeros, ones = jnp.zeros(x.shape, np.int32), jnp.ones(updates.shape, np.int32)
        counts = lax.scatter_add(zeros, indices, ones, p["dimension_numbers"], mode=p["mode"])
        on_all = _mapped(on_one, x.ndim)
        return lax.fori_loop(0, counts.max(), lambda done, x: jnp.where(done < counts, on_all(x), x), x)

    return apply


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
