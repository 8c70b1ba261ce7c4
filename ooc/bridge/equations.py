"""What the rest of the bridge needs to know about a jaxpr's equations."""

from __future__ import annotations

import inspect
import itertools
import math
import os
import site
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from ooc import compat
from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import checked_dtype
from ooc.graph import Node

Equation = Any
# From an equation and its operands to its results, or to None if this form of it cannot be tiled.
Rule = Callable[..., Node | Sequence[Node] | None]

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(jax.__file__),
        os.path.dirname(os.path.dirname(__file__)),
    )
)


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _generator(aval: Any) -> Any:
    kinds = []
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), aval.dtype))
    return kinds[0]


def is_threefry(aval: Any) -> bool:
    """Whether these are keys of JAX's default generator."""
    return str(aval.dtype) == "key<fry>"


def as_key(data: Any, aval: Any) -> jax.Array:
    """The key of the type `aval` that has this raw data."""
    return jax.random.wrap_key_data(data, impl=_generator(aval))


def with_keys(arrays: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    """The values of these variables, from their raw data."""
    return [as_key(x, v.aval) if is_key(v.aval) else x for x, v in zip(arrays, variables, strict=True)]


def raw_data(values: Sequence[Any]) -> list[jax.Array]:
    return [jax.random.key_data(x) if is_key(x) else x for x in values]


def bind(equation: Equation, operands: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    """The equation's results in JAX, with its own parameters or others."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params or equation.params))
    return list(results) if primitive.multiple_results else [results]


def node_type(aval: Any) -> tuple[Shape, np.dtype]:
    """The shape and type of the node that stands for a JAX value. A PRNG key is held as its raw data."""
    if is_key(aval):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return tuple(map(int, aval.shape)), checked_dtype(aval.dtype, "A value in the function given to ooc.jit")


def result_shape(equation: Equation) -> Shape:
    return tuple(map(int, equation.outvars[0].aval.shape))


def result_dtype(equation: Equation) -> np.dtype:
    return node_type(equation.outvars[0].aval)[1]


def values_of(equation: Equation) -> list[Any]:
    """The abstract values of the operands, then of the results."""
    return [variable.aval for variable in (*equation.invars, *equation.outvars)]


def bytes_of(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def nested(equation: Equation) -> Iterator[Equation]:
    """The equations in the bodies of a loop, a branch or a call, at any depth."""
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested(inner)


def needed(all_equations: Sequence[Equation], outputs: Sequence[Any]) -> list[Equation]:
    """The equations that have effects or lead to `outputs`."""
    live, kept = set(map(id, outputs)), []
    for equation in reversed(all_equations):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or file.startswith("<frozen")


def user_line(callers: Sequence[Equation]) -> str:
    """Where the user wrote the last of `callers`, each of which stands in the body of the one before."""
    stacks = [e.source_info.traceback.frames for e in callers if e.source_info.traceback is not None]
    # JAX reuses the trace of a nested jit, so the frames outside that trace may be of an earlier call.
    own = [compat.frames_within_trace(stack) for stack in stacks]
    for frame in itertools.chain(*reversed(own), *stacks[:1]):
        if not is_library(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}"
    # A library's function was given to `ooc.jit` as it is, so the user's line is that of the call.
    running = ((f.f_code.co_filename, line) for f, line in traceback.walk_stack(inspect.currentframe()))
    return next((f"{file}:{line}" for file, line in running if not is_library(file)), "an unknown line")
