"""Tracing a user's function on ever new shapes does not fill JAX's store of traces."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import partial_eval

import ooc
from ooc.ops import traces


@pytest.mark.parametrize("apply", [ooc.jit(jnp.sinh), lambda x: ooc.map_tiles(jnp.cosh, x)])
def test_traces_of_old_shapes_are_dropped(apply, monkeypatch):
    monkeypatch.setattr(traces, "_TRACES_BETWEEN_CLEARINGS", 2)

    def stored_after(lengths):
        for length in lengths:
            apply(ooc.ones(length, np.float32))
        return len(partial_eval.trace_to_jaxpr.cache_keys())

    before = stored_after(range(1000, 1002))
    assert stored_after(range(2000, 2012)) < before + 6
