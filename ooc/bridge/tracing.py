"""The public `jit`: trace a function by the shapes of its arguments, and keep the traces."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import tree_util

from ooc.array import Array
from ooc.bridge import fallback, positions
from ooc.bridge.arguments import opaque
from ooc.bridge.closures import Snapshot
from ooc.bridge.equations import is_key
from ooc.bridge.lowering import Lowering, value_node
from ooc.graph import Node
from ooc.ops.core import as_node
from ooc.ops.traces import note_trace

# For each function: enough for the shapes of a program's batches. The least recently used goes first.
_MOST_TRACES = 64
# JAX's settings that change what a function traces to.
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)
_AS_ARGUMENTS = "Pass every ooc.Array to the outermost ooc.jit function as an argument."

_tracing = ContextVar("ooc_tracing", default=False)


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Any]:
    """An ordinary JAX function, made to take `ooc.Array`s anywhere in its pytree arguments.

    A call runs no job. It returns the function's pytree with lazy arrays of JAX's types as leaves, to be
    given to `ooc.compute`, `persist` or `save`. Transformations go inside: `ooc.jit(jax.grad(loss))`.
    NumPy arrays count with the values that they have at the call.

    Args:
        fun: The function. Without it, the result is a decorator.
        static_argnums: The positions of arguments that are hashable values and not arrays, as in `jax.jit`.
        static_argnames: The names of such arguments.

    Example:
        >>> gradient = ooc.jit(jax.grad(lambda x: jnp.sum(x**2)))
        >>> gradient(ooc.arange(3.0)).compute()
        array([0., 2., 4.], dtype=float32)
    """
    if fun is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    if not callable(fun):
        raise TypeError(f"ooc.jit takes a function, not a {type(fun).__name__}.")
    traces = _Traces(fun, *_static_parameters(fun, static_argnums, static_argnames))

    @functools.wraps(fun, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return traces.call(args, kwargs)

    jitted._ooc_traces = traces  # type: ignore[attr-defined]
    return jitted


def _static_parameters(fun: Callable[..., Any], numbers: Any, names: Any) -> tuple[set[int], set[str]]:
    """The static positions and keywords. If only one kind is given, the signature supplies the other."""
    positions = set(
        map(operator.index, numbers if np.iterable(numbers) else [] if numbers is None else [numbers])
    )
    keywords = {names} if isinstance(names, str) else set(names or ())
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        return positions, keywords
    kinds = {parameter.kind for parameter in parameters}
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = len(positional)
    if inspect.Parameter.VAR_POSITIONAL not in kinds and any(not -count <= i < count for i in positions):
        raise ValueError(f"static_argnums={numbers!r}, but the function has {count} positional parameters.")
    if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := keywords - {p.name for p in parameters}):
        raise ValueError(f"static_argnames has {sorted(unknown)}, which the function does not take.")
    either = {i: p.name for i, p in enumerate(positional) if p.kind == p.POSITIONAL_OR_KEYWORD}
    if names is None:
        return positions, {name for i, name in either.items() if i in positions}
    if numbers is None:
        return {i for i, name in either.items() if name in keywords}, keywords
    return positions, keywords


@dataclass
class _Trace:
    jaxpr: Any
    layout: Any
    statics: Snapshot
    lowering: Lowering = field(default_factory=Lowering)

    def results(self, arguments: Sequence[Node]) -> Any:
        avals = self.jaxpr.out_avals
        # The gradient of an integer has no values.
        wanted = [i for i, aval in enumerate(avals) if aval.dtype != jax.dtypes.float0]
        nodes = dict(zip(wanted, self.lowering.evaluate(self.jaxpr, arguments, wanted=wanted), strict=True))
        leaves: list[Any] = [
            Array(nodes[i], _weak=aval.weak_type) if i in nodes else np.zeros(aval.shape, aval.dtype)
            for i, aval in enumerate(avals)
        ]
        # No lazy array has the type of a key.
        keys = [i for i in wanted if is_key(avals[i])]
        for i, data in zip(keys, fallback.computed([nodes[i] for i in keys]), strict=True):
            leaves[i] = fallback.as_key(data, avals[i])
        return self.layout.unflatten(leaves)


class _Traces:
    """The traces of one function, good for as long as what it refers to stays the same."""

    def __init__(self, function: Callable[..., Any], positions: set[int], keywords: set[str]) -> None:
        self.function, self.positions, self.keywords = function, positions, keywords
        self._traces: collections.OrderedDict[Any, _Trace] = collections.OrderedDict()
        self._surroundings: Snapshot | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple:
        return _Traces, (self.function, self.positions, self.keywords)

    def call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        static: dict[Any, Any] = {i: x for i, x in enumerate(args) if {i, i - len(args)} & self.positions}
        static |= {name: kwargs[name] for name in sorted(self.keywords & set(kwargs))}
        dynamic = (
            [None if i in static else x for i, x in enumerate(args)],
            {name: x for name, x in kwargs.items() if name not in static},
        )
        leaves, layout = tree_util.tree_flatten_with_path(dynamic)
        if _tracing.get() or any(isinstance(leaf, jax.core.Tracer) for _, leaf in leaves):
            if any(isinstance(leaf, Array) for _, leaf in leaves):
                raise TypeError(
                    "An ooc.jit function got an ooc.Array while JAX was tracing. Put transformations "
                    f"inside, as in ooc.jit(jax.grad(f)). {_AS_ARGUMENTS}"
                )
            return self.function(*args, **kwargs)
        _check_static(static)
        arguments = [_argument(leaf, place) for place, leaf in leaves]
        trace = self._trace(static, layout, tuple(spec for _, spec in arguments))
        return trace.results([node for node, _ in arguments])

    def _trace(self, static: dict[Any, Any], layout: Any, specs: tuple) -> _Trace:
        settings = tuple(getattr(jax.config, name) for name in _SETTINGS)
        key = (tuple((name, type(x), x) for name, x in static.items()), layout, specs, settings)
        with self._lock:
            surroundings = Snapshot(self.function)
            if not surroundings.matches(self._surroundings):
                self._traces.clear()
            trace = self._traces.pop(key, None)
            if trace is None or not Snapshot(static).matches(trace.statics):
                try:
                    trace = self._new_trace(static, layout, specs)
                except TypeError as error:
                    if surroundings.has_lazy_arrays:
                        cause = "The function closes over an ooc.Array, which JAX cannot trace."
                        error.add_note(f"{cause} {_AS_ARGUMENTS}")
                    raise
                except (OverflowError, ValueError) as error:
                    # JAX notices some positions that are too large by itself, but does not say what to do.
                    huge = any(spec.size > np.iinfo(np.int32).max for spec in specs)
                    if huge and (isinstance(error, OverflowError) or "int32" in str(error)):
                        kind = OverflowError if isinstance(error, OverflowError) else ValueError
                        raise kind(
                            f"{error}\nAn argument has 2**31 elements or more. {positions.REMEDY}"
                        ) from error
                    raise
                # Afterwards, since tracing may itself change things, such as a counter of calls.
                self._surroundings = Snapshot(self.function)
            # Otherwise it can never be used again, and would only keep its copies of closed-over arrays.
            if surroundings.complete:
                self._traces[key] = trace
            if len(self._traces) > _MOST_TRACES:
                self._traces.popitem(last=False)
            return trace

    def _new_trace(self, static: dict[Any, Any], layout: Any, specs: tuple) -> _Trace:
        # A new function each time, or JAX would answer from its own cache.
        def flat(*leaves: jax.Array) -> Any:
            args, kwargs = layout.unflatten(leaves)
            named = {name: x for name, x in static.items() if isinstance(name, str)}
            return self.function(*(static.get(i, x) for i, x in enumerate(args)), **kwargs, **named)

        note_trace()
        token = _tracing.set(True)
        try:
            # On a GPU, JAX's own default is TF32, which would reach the equations that run whole.
            with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):
                jaxpr, results = jax.make_jaxpr(flat, return_shape=True)(*specs)
        finally:
            _tracing.reset(token)
        return _Trace(jaxpr, tree_util.tree_structure(results), Snapshot(static))


def _check_static(static: dict[Any, Any]) -> None:
    for name, value in static.items():
        try:
            hash(value)
        except TypeError:
            raise ValueError(
                f"The static argument {name!r} is a {type(value).__name__}, which is not hashable. "
                "Pass a hashable value such as a tuple, or do not make it static."
            ) from None


def _argument(leaf: Any, place: tuple) -> tuple[Node, jax.ShapeDtypeStruct]:
    """The node for one leaf of the arguments, and what JAX is told about it."""
    where = ("args", "kwargs")[place[0].idx] + tree_util.keystr(place[1:])
    if isinstance(leaf, jax.Array | int | float | complex):
        aval = jax.typeof(leaf)
        spec = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        node = leaf._node if isinstance(leaf, Array) else as_node(leaf)
        weak = isinstance(leaf, Array) and leaf._weak
        spec = jax.ShapeDtypeStruct(node.shape, jax.dtypes.canonicalize_dtype(node.dtype), weak_type=weak)
        leaf = node if isinstance(leaf, Array) else leaf
    else:
        raise TypeError(
            f"The argument {where} is a {type(leaf).__name__}, not an array or a number. "
            "Name it in static_argnums or static_argnames."
        )
    return opaque(value_node(leaf, spec, f"the argument {where}"), where), spec
