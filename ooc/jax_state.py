"""What JAX keeps for the whole process: its traces, and whether its runtime has started."""

from jax._src import xla_bridge
from jax._src.interpreters import partial_eval, pxla


def forget_library_traces() -> None:
    """Drop the traces that JAX keeps of its own functions, one for each shape that they ever met.

    `jnp.add` and its like are jitted, so each kernel of a new shape leaves dozens, and JAX sets no limit.
    Users' own functions keep their traces, and so their compiled code.
    """
    traces = partial_eval.trace_to_jaxpr
    for function in {key[0]() for key in traces.cache_keys()}:
        if str(getattr(function, "__module__", "")).startswith("jax."):
            traces.evict_weakref(function)


def forget_lowerings() -> None:
    """Leave compiled code to whoever holds it, so that it is freed when they let go.

    This cache is meant to lose an entry with its key. Under `keep_unused` the value is the key itself,
    which so stays for ever, and the compiled code with it.
    """
    pxla._dce_jaxpr.cache_clear()


def runtime_has_started() -> bool:
    return xla_bridge.backends_are_initialized()
