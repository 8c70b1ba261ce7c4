"""Every use of a name that JAX keeps private, each with a check that it still means what ooc assumes.

A check runs when its feature is first used, so that a change in JAX stops that feature alone.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

# Part of the name of each function through which JAX starts to trace.
_TRACING_FUNCTION = "trace_to_jaxpr"
# The function that moves the steps that are the same in each turn out of a scan. Later releases have none.
_HOISTING_FUNCTION = "_scan_known_hoisting"
# The field of an exported function that holds its derivative.
_DERIVATIVE_FIELD = "_get_vjp"


def _require(holds: bool, assumption: str) -> None:
    if not holds:
        raise RuntimeError(
            f"ooc relies on a detail that jax {jax.__version__} has changed: {assumption}. "
            "Install an earlier release of JAX, or a later one of ooc, and please report it."
        )


def _private(path: str, *attributes: str) -> Any:
    """The object at `path` under `jax._src`, which has to have these attributes."""
    found: Any = jax._src
    for name in path.split("."):
        found = getattr(found, name, None)
    _require(
        found is not None and all(hasattr(found, name) for name in attributes),
        f"jax._src.{path} exists" + "".join(f", and has {name}" for name in attributes),
    )
    return found


def runtime_has_started() -> bool:
    return bool(_private("xla_bridge.backends_are_initialized")())


def forget_library_traces() -> None:
    """Drop the traces that JAX keeps of its own functions, one for each shape that they ever met.

    `jnp.add` and its like are jitted, so each kernel of a new shape leaves dozens, and JAX sets no limit.
    Users' own functions keep their traces, and so their compiled code.
    """
    for path in ("interpreters.partial_eval.trace_to_jaxpr", "pjit._infer_params_cached"):
        traces = _private(path, "cache_keys", "evict_weakref")
        for function in {key[0]() for key in traces.cache_keys()}:
            if str(getattr(function, "__module__", "")).startswith("jax."):
                traces.evict_weakref(function)
    # These keep the arguments' types for thousands of kernels, and are quick to fill again.
    for name in ("_process_in_axis_resources", "_check_and_canonicalize_out_shardings"):
        _private(f"pjit.{name}", "cache_clear").cache_clear()


def forget_lowerings() -> None:
    """Leave compiled code to whoever holds it, so that it is freed when they let go.

    This cache is meant to lose an entry with its key. Under `keep_unused` the value is the key itself,
    which so stays for ever, and the compiled code with it.
    """
    _private("interpreters.pxla._dce_jaxpr", "cache_clear").cache_clear()


def without_derivative(exported: jax.export.Exported) -> jax.export.Exported:
    """`exported` without the one part of it that does not pickle."""
    names = {field.name for field in dataclasses.fields(exported)}
    _require(_DERIVATIVE_FIELD in names, f"jax.export.Exported has a field {_DERIVATIVE_FIELD}")
    cleared: dict[str, Any] = {_DERIVATIVE_FIELD: None}
    return dataclasses.replace(exported, **cleared)


def expanded(equation: Any) -> Callable[..., list[Any]]:
    """The function that a `call_hi_primitive` equation stands for, in ordinary primitives."""
    _require(hasattr(equation.primitive, "to_lojax"), "call_hi_primitive has to_lojax")
    return functools.partial(equation.primitive.to_lojax, **equation.params)


def side_searched(equation: Any) -> str | None:
    """The `side` of a `call_hi_primitive` equation that stands for `searchsorted`."""
    primitive = equation.params.get("_prim")
    return primitive.side if type(primitive) is _private("numpy.hijax.SearchSorted") else None


def one_gamma_sample(key: jax.Array, a: jax.Array, log_space: bool) -> jax.Array:
    """What `jax.random.gamma` makes of the key that it has split off for one element."""
    return _private("random.core._gamma_one")(key, a, log_space)


def poisson_sampler(dtype: Any) -> Callable[..., jax.Array]:
    """The loops that a `random_poisson` equation stands for, as a function of its keys and rates."""
    return functools.partial(_private("random.core._poisson_impl_local"), dtype=dtype)


def ragged_product(params: dict[str, Any]) -> Callable[..., jax.Array]:
    """The masked, dense product that a `ragged_dot_general` equation with these parameters stands for."""
    return functools.partial(_private("lax.lax._ragged_dot_general_impl"), **params)


def cache_weakly(*types: type) -> None:
    """Keep JAX's cache of result types from holding a primitive's parameters of these types for ever."""
    _private("util.weakref_cache_key_types", "update").update(types)


def device_count(context: Any) -> int:
    """On how many devices the program of a lowering rule's `context` runs."""
    axes = context.module_context.axis_context
    count: Any = axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", None)
    _require(count is not None, "a lowering's axis_context has a mesh or num_devices")
    return int(count)


def frames_within_trace(frames: Iterable[Any]) -> Iterator[Any]:
    """Of the frames of an equation's traceback, innermost first, those of the trace that made it."""
    _check_tracing_frame()
    return itertools.takewhile(lambda frame: _TRACING_FUNCTION not in frame.function_name, frames)


@functools.cache
def _check_tracing_frame() -> None:
    names: list[str] = []
    jax.make_jaxpr(lambda: names.extend(_callers()))()
    inside = names[: names.index(_check_tracing_frame.__name__)]
    _require(any(_TRACING_FUNCTION in name for name in inside), f"tracing goes through {_TRACING_FUNCTION}")


def _callers() -> list[str]:
    """The names of the functions that are running, innermost first."""
    return [frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe())]


def is_hoisting_from_scan() -> bool:
    """Whether the caller is a rule that JAX has called to find what it can move out of a scan."""
    return _HOISTING_FUNCTION in _callers()


def check_stays_in_scan(primitive: Any, bind: Callable[[Any], Any]) -> None:
    """Check that differentiation leaves `primitive` in a loop, although its operand never changes there."""

    def loop(x: jax.Array, fixed: jax.Array) -> jax.Array:
        def step(carry: jax.Array, _: None) -> tuple[jax.Array, None]:
            bind(fixed)
            return carry * carry, None

        return jax.lax.scan(step, x, length=2)[0]

    equations = jax.make_jaxpr(jax.grad(loop))(np.float32(1), np.float32(1)).eqns
    inside = [e for outer in equations for body in jaxprs_in_params(outer.params) for e in body.eqns]
    _require(
        sum(equation.primitive is primitive for equation in inside) == 1,
        f"only {_HOISTING_FUNCTION} moves a step with effects out of a scan",
    )
