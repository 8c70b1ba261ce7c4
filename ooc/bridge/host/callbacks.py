"""Call a NumPy function from inside compiled JAX code.

`io_callback` hands its operands over as JAX arrays, and on jax 0.10 reading a large one waits for a
thread that may be the callback's own. The primitive here hands over NumPy arrays, and waits for nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive, no_effects
from jax.interpreters import mlir

from ooc import compat

HostFunction = Callable[[np.ndarray], Sequence[np.ndarray]]


@functools.cache
def effects(ordered: bool) -> Any:
    """What a primitive that is lowered by `lower` must declare."""
    if not ordered:
        return no_effects
    return frozenset(jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects)


def spans_devices(context: Any) -> bool:
    """Whether the program being lowered runs on several devices."""
    return compat.device_count(context) > 1


def lower(context: Any, operand: Any, function: HostFunction, *, ordered: bool) -> Any:
    """Lower a primitive of one operand to a call of `function`, which must not keep its argument."""
    (given,), results = context.avals_in, context.avals_out
    # The callback's thread may lack the caller's x64 mode, so 64-bit values cross as pairs of words.
    carriers = tuple(jax.eval_shape(_to_words, jax.ShapeDtypeStruct(r.shape, r.dtype)) for r in results)
    given_shape, given_dtype, gathered = given.shape, given.dtype, spans_devices(context)

    def on_host(words: Any) -> tuple[np.ndarray, ...]:
        values = function(_reinterpreted(np.asarray(words), given_shape, given_dtype))
        return tuple(_reinterpreted(v, c.shape, c.dtype) for v, c in zip(values, carriers, strict=True))

    def traced(x: jax.Array) -> list[jax.Array]:
        if gathered:
            # Only JAX's own callback can gather the shards on one device.
            words = io_callback(on_host, carriers, _to_words(x), ordered=ordered)
        else:
            words = _call.bind(_to_words(x), function=on_host, results=carriers, ordered=ordered)
        return [_from_words(w, result.dtype) for w, result in zip(words, results, strict=True)]

    return mlir.lower_fun(traced, multiple_results=True)(context, operand)


def _reinterpreted(x: np.ndarray, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return x if x.dtype == dtype else np.ascontiguousarray(x).reshape(-1).view(dtype).reshape(shape)


def _to_words(x: jax.Array) -> jax.Array:
    if x.dtype == np.complex128:
        x = jnp.stack([x.real, x.imag], axis=-1)
    return jax.lax.bitcast_convert_type(x, np.uint32) if x.dtype in (np.float64, np.int64, np.uint64) else x


def _from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == np.complex128:
        parts = jax.lax.bitcast_convert_type(words, np.float64)
        return jax.lax.complex(parts[..., 0], parts[..., 1])
    return words if words.dtype == dtype else jax.lax.bitcast_convert_type(words, dtype)


def _abstract_call(x: Any, *, function: Any, results: Sequence[Any], ordered: bool) -> tuple[list, Any]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in results], effects(ordered)


def _lower_call(context: Any, x: Any, *, function: Any, results: Any, ordered: bool) -> Any:
    effect = next(iter(effects(ordered)), None)
    token = context.tokens_in.get(effect) if ordered else None
    values, token, _ = mlir.emit_python_callback(
        context,
        function,
        token,
        [x],
        context.avals_in,
        context.avals_out,
        has_side_effect=ordered,
        returns_token=ordered,
    )
    if effect is not None:
        context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return values


_call = Primitive("ooc_host_call")
_call.multiple_results = True
_call.def_effectful_abstract_eval(_abstract_call)
mlir.register_lowering(_call, _lower_call, cacheable=False)
