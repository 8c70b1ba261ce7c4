"""The public `jit`: trace a function by the shapes of its arguments, and keep the traces."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import tree_util
from jax.extend.backend import backends

from ooc.array import Array
from ooc.bridge import fallback, positions
from ooc.bridge.arguments import opaque
from ooc.bridge.captures import with_replaced
from ooc.bridge.closures import Snapshot
from ooc.bridge.equations import as_key, is_key, nested
from ooc.bridge.lowering import value_node
from ooc.bridge.templates import Template
from ooc.graph import Node
from ooc.interop.frameworks import Leaf, flatten, refuse_hidden_arrays
from ooc.kernel import jax_precision
from ooc.ops.core import as_node
from ooc.ops.traces import note_trace
from ooc.options import resolve
from ooc.scheduler.planning.refusal import too_little
from ooc.units import format_bytes

# For each function: enough for the shapes of a program's batches. The least recently used goes first.
_MOST_TRACES = 64
# An equation and its nodes take over 2 kB outside the budget, and a model has thousands. A few traces are
# kept whatever their size, since generation takes turns between a prompt and single tokens.
_MOST_EQUATIONS, _FEWEST_TRACES = 10_000, 3
# JAX's settings that change what a function traces to.
_CONFIGURATION = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)
_AS_ARGUMENTS = "Pass every ooc.Array to the outermost ooc.jit function as an argument."
_AS_PYTREE = "Keep arrays in dicts, lists or tuples, or register the class with jax.tree_util."

_tracing = ContextVar("ooc_tracing", default=False)


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    inline: bool = False,
) -> Callable[..., Any]:
    """An ordinary JAX function, made to take `ooc.Array`s anywhere in its pytree arguments.

    A call runs no job. It returns the function's pytree with lazy arrays of JAX's types as leaves, to be
    given to `ooc.compute`, `persist` or `save`. Transformations go inside: `ooc.jit(jax.grad(loss))`.
    NumPy arrays count with the values that they have at the call. Leaves that are neither arrays nor
    numbers, and the Python numbers in an Equinox module, go in and come out as they are.

    Args:
        fun: The function, or a pytree that can be called, such as a model. Without it,
            the result is a decorator.
        static_argnums: The positions of arguments that are hashable values and not arrays, as in `jax.jit`.
        static_argnames: The names of such arguments.
        donate_argnums, donate_argnames, keep_unused, inline: Taken so that code written for `jax.jit` runs.
            They have no effect: a lazy array has no buffer to reuse, and a donated one stays valid.

    Example:
        >>> gradient = ooc.jit(jax.grad(lambda x: jnp.sum(x**2)))
        >>> gradient(ooc.arange(3.0)).compute()
        array([0., 2., 4.], dtype=float32)
    """
    if fun is None:
        static: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(
            jit, **static, donate_argnums=donate_argnums, donate_argnames=donate_argnames
        )
    if not callable(fun):
        raise TypeError(f"ooc.jit takes a function, not a {type(fun).__name__}.")
    _named_parameters(fun, "donate", donate_argnums, donate_argnames)
    # A model that is itself called holds its weights, which have to be traced like arguments.
    is_model = any(isinstance(leaf, Array) for leaf in tree_util.tree_leaves(fun))
    own = {"_ooc_model": fun} if is_model else {}
    statics = _named_parameters(fun, "static", static_argnums, static_argnames)
    traces = _Traces(_call_model if is_model else fun, *statics)

    @functools.wraps(fun, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return traces.call(args, kwargs | own)

    jitted._ooc_traces = traces  # type: ignore[attr-defined]
    return jitted


def _call_model(*args: Any, _ooc_model: Callable[..., Any], **kwargs: Any) -> Any:
    return _ooc_model(*args, **kwargs)


def _named_parameters(fun: Callable, role: str, numbers: Any, names: Any) -> tuple[set[int], set[str]]:
    """The positions and keywords in a `role`. If only one kind is given, the signature supplies the other."""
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
        raise ValueError(f"{role}_argnums={numbers!r}, but the function has {count} positional parameters.")
    if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := keywords - {p.name for p in parameters}):
        raise ValueError(f"{role}_argnames has {sorted(unknown)}, which the function does not take.")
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
    # The leaves of the result that are no arrays, by their position among all its leaves.
    settings: dict[int, Any]
    # Whether the function could reach one while it was traced. Its values may then be in the jaxpr.
    saw_lazy_arrays: bool

    def __post_init__(self) -> None:
        # The gradient of an integer has no values.
        self.wanted = [i for i, aval in enumerate(self.jaxpr.out_avals) if aval.dtype != jax.dtypes.float0]
        self.template = Template(self.jaxpr, self.wanted)
        self.equations = sum(1 + len(list(nested(equation))) for equation in self.jaxpr.eqns)

    def results(self, arguments: Sequence[Node]) -> Any:
        avals = self.jaxpr.out_avals
        nodes = dict(zip(self.wanted, self.template.results(arguments), strict=True))
        leaves: list[Any] = [
            Array(nodes[i], _weak=aval.weak_type) if i in nodes else np.zeros(aval.shape, aval.dtype)
            for i, aval in enumerate(avals)
        ]
        # No lazy array has the type of a key.
        keys = [i for i in nodes if is_key(avals[i])]
        if (needed := sum(nodes[i].nbytes for i in keys)) and needed > (given := resolve({}).budget):
            cause = f"they are computed at the call, under ooc.config, and take {format_bytes(needed)}"
            way_round = ", or return jax.random.key_data(keys), which is lazy, and wrap it where it is used"
            raise too_little(
                "A result that holds typed PRNG keys", "memory", given, cause, 2 * needed, way_round
            )
        for i, data in zip(keys, fallback.computed([nodes[i] for i in keys]), strict=True):
            leaves[i] = as_key(data, avals[i])
        return self.layout.unflatten(_merged(leaves, self.settings))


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
        leaves, layout = flatten(dynamic)
        if _tracing.get() or any(isinstance(leaf.value, jax.core.Tracer) for leaf in leaves):
            if any(isinstance(leaf.value, Array) for leaf in leaves):
                raise TypeError(
                    "An ooc.jit function got an ooc.Array while JAX was tracing. Put transformations "
                    f"inside, as in ooc.jit(jax.grad(f)). {_AS_ARGUMENTS}"
                )
            return self.function(*args, **kwargs)
        _check_static(static)
        arguments = [_argument(leaf.value, _named(leaf.place)) for leaf in leaves if not leaf.is_setting]
        specs = tuple(spec for _, spec in arguments)
        trace, captured = self._trace(static, _settings_among(leaves), layout, specs)
        return trace.results([*(node for node, _ in arguments), *captured])

    def _trace(
        self, static: dict[Any, Any], settings: dict[int, Any], layout: Any, specs: tuple
    ) -> tuple[_Trace, list[Node]]:
        """The trace, and the closed-over lazy arrays that it takes after the arguments."""
        configuration = tuple(getattr(jax.config, name) for name in _CONFIGURATION)
        with self._lock:
            surroundings = Snapshot(self.function)
            if not surroundings.matches(self._surroundings):
                self._traces.clear()
            lazy = surroundings.lazy_arrays
            key = (_as_key(static), _as_key(settings), layout, specs, tuple(map(_spec, lazy)), configuration)
            trace = self._traces.pop(key, None)
            statics = Snapshot((static, settings))
            if trace is None or not statics.matches(trace.statics):
                try:
                    trace = self._either_trace(static, settings, layout, specs, lazy)
                except TypeError as error:
                    if statics.lazy_arrays:
                        cause = "An argument that is static, or is no pytree, holds an ooc.Array."
                        error.add_note(f"{cause} {_AS_PYTREE}")
                    raise
                except (OverflowError, ValueError) as error:
                    # JAX notices some positions that are too large by itself, but does not say what to do.
                    huge = any(x.size > np.iinfo(np.int32).max for x in (*specs, *lazy))
                    if huge and (isinstance(error, OverflowError) or "int32" in str(error)):
                        kind = OverflowError if isinstance(error, OverflowError) else ValueError
                        raise kind(
                            f"{error}\nAn argument has 2**31 elements or more. {positions.REMEDY}"
                        ) from error
                    raise
                # Afterwards, since tracing may itself change things, such as a counter of calls.
                self._surroundings = Snapshot(self.function)
            # Otherwise it can never be used again, and would only keep its copies of closed-over arrays.
            if surroundings.complete and not (trace.saw_lazy_arrays or statics.lazy_arrays):
                self._traces[key] = trace
            while self._keeps_too_much():
                self._traces.popitem(last=False)
            taken = lazy if len(trace.jaxpr.in_avals) > len(specs) else []
            return trace, [_argument(x, f"closure[{i}]")[0] for i, x in enumerate(taken)]

    def _keeps_too_much(self) -> bool:
        count, equations = len(self._traces), sum(trace.equations for trace in self._traces.values())
        return count > _MOST_TRACES or (count > _FEWEST_TRACES and equations > _MOST_EQUATIONS)

    def _either_trace(
        self, static: dict[Any, Any], settings: dict[int, Any], layout: Any, specs: tuple, lazy: list[Array]
    ) -> _Trace:
        """Closed-over lazy arrays are traced, unless the function asks for their values.

        That order runs a function once if `jax.jit` could run it, which matters to one that counts or draws.
        """
        try:
            return self._new_trace(static, settings, layout, specs, lazy)
        except (TypeError, AttributeError, IndexError):
            if lazy:
                with contextlib.suppress(TypeError):
                    return self._new_trace(static, settings, layout, specs, [])
            raise

    def _new_trace(
        self, static: dict[Any, Any], settings: dict[int, Any], layout: Any, specs: tuple, lazy: list[Array]
    ) -> _Trace:
        returned = []

        # A new function each time, or JAX would answer from its own cache.
        def flat(arrays: Sequence[jax.Array], captured: Sequence[jax.Array]) -> list[Any]:
            args, kwargs = layout.unflatten(_merged(arrays, settings))
            named = {name: x for name, x in static.items() if isinstance(name, str)}
            tracers = dict(zip(map(id, lazy), captured, strict=True))
            function = with_replaced(self.function, tracers) if lazy else self.function
            saw_lazy_arrays = bool(Snapshot(function).lazy_arrays)
            try:
                result = function(*(static.get(i, x) for i, x in enumerate(args)), **kwargs, **named)
            except TypeError as error:
                if saw_lazy_arrays:
                    cause = "The function closes over an ooc.Array in a place where it cannot be traced."
                    error.add_note(f"{cause} {_AS_ARGUMENTS}")
                raise
            leaves, structure = flatten(result)
            _check_settings(leaves)
            refuse_hidden_arrays(structure, jax.core.Tracer, "The function's result")
            returned.append((structure, _settings_among(leaves), saw_lazy_arrays))
            return [leaf.value for leaf in leaves if not leaf.is_setting]

        note_trace()
        token = _tracing.set(True)
        try:
            # On a GPU, JAX's own default is TF32, which would reach the equations that run whole.
            exact = jax_precision("highest", *backends())
            with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or exact):
                jaxpr = jax.make_jaxpr(flat)(specs, list(map(_spec, lazy)))
        finally:
            _tracing.reset(token)
        ((structure, passed, saw_lazy_arrays),) = returned
        return _Trace(jaxpr, structure, Snapshot((static, settings)), passed, saw_lazy_arrays)


def _settings_among(leaves: Sequence[Leaf]) -> dict[int, Any]:
    return {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_setting}


def _merged(arrays: Sequence[Any], settings: dict[int, Any]) -> list[Any]:
    remaining = iter(arrays)
    return [settings[i] if i in settings else next(remaining) for i in range(len(arrays) + len(settings))]


def _as_key(values: dict[Any, Any]) -> tuple:
    """What cannot be hashed goes by its identity. The trace's snapshot keeps it alive, and sees it change."""
    return tuple((name, type(x), x if _is_hashable(x) else id(x)) for name, x in values.items())


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _check_settings(results: Sequence[Leaf]) -> None:
    for place, value, is_setting in results:
        if is_setting and Snapshot(value).has_tracers:
            raise TypeError(
                f"The result{tree_util.keystr(place)} of the function is a {type(value).__name__}, which is "
                f"no pytree but holds arrays that the function computed. {_AS_PYTREE}"
            )


def _check_static(static: dict[Any, Any]) -> None:
    for name, value in static.items():
        if not _is_hashable(value):
            raise ValueError(
                f"The static argument {name!r} is a {type(value).__name__}, which is not hashable. "
                "Pass a hashable value such as a tuple, or do not make it static."
            )


def _named(place: tuple) -> str:
    return ("args", "kwargs")[place[0].idx] + tree_util.keystr(place[1:])


def _spec(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), weak_type=x._weak)


def _argument(leaf: Any, where: str) -> tuple[Node, jax.ShapeDtypeStruct]:
    """The node for one leaf of the arguments, and what JAX is told about it."""
    if isinstance(leaf, jax.Array | int | float | complex):
        aval = jax.typeof(leaf)
        spec = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    elif isinstance(leaf, Array):
        spec, leaf = _spec(leaf), leaf._node
    else:
        spec = _spec(Array(as_node(leaf)))
    return opaque(value_node(leaf, spec, f"the argument {where}"), where), spec
