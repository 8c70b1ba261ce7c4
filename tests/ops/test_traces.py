"""Tracing a user's function on ever new shapes does not fill JAX's store of traces."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import partial_eval

import ooc
from ooc.ops import traces


@pytest.mark.parametrize("apply", [lambda f, x: ooc.jit(f)(x), ooc.map_tiles])
def test_traces_of_old_shapes_are_dropped(apply, monkeypatch):
    monkeypatch.setattr(traces, "_TRACES_BETWEEN_CLEARINGS", 4)
    for length in range(1000, 1012):
        apply(lambda x: jnp.sinh(x), ooc.ones(length, np.float32))
    functions = [key[0]() for key in partial_eval.trace_to_jaxpr.cache_keys()]
    assert sum(getattr(function, "__name__", "") == "sinh" for function in functions) <= 4
