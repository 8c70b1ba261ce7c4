"""JAX's private names are used in one file, and a change to any of them is an error."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

from ooc import compat

CHANGED = f"jax {jax.__version__} has changed"


def test_an_export_pickles_without_its_derivative(monkeypatch):
    exported = jax.export.export(jax.jit(jnp.negative))(np.float32(0))
    assert pickle.loads(pickle.dumps(compat.without_derivative(exported))).call(np.float32(2)) == -2
    monkeypatch.setattr(compat, "_DERIVATIVE_FIELD", "renamed")
    with pytest.raises(RuntimeError, match=CHANGED):
        compat.without_derivative(exported)


def test_a_parameter_that_is_cached_weakly_is_freed(monkeypatch):
    class Matrix:
        pass

    primitive, matrix = Primitive("keeps_a_parameter"), Matrix()
    primitive.def_abstract_eval(lambda x, matrix: x)
    compat.cache_weakly(Matrix)
    primitive.abstract_eval(jax.core.ShapedArray((), np.float32), matrix=matrix)
    alive = weakref.ref(matrix)
    del matrix
    gc.collect()
    assert alive() is None
    monkeypatch.delattr(jax._src.util, "weakref_cache_key_types")
    with pytest.raises(RuntimeError, match=CHANGED):
        compat.cache_weakly(Matrix)


@pytest.mark.parametrize(
    ("function", "path"),
    [
        (compat.runtime_has_started, "xla_bridge.backends_are_initialized"),
        (compat.forget_library_traces, "interpreters.partial_eval.trace_to_jaxpr"),
        (compat.forget_lowerings, "interpreters.pxla._dce_jaxpr"),
        (lambda: compat.ragged_product({}), "lax.lax._ragged_dot_general_impl"),
    ],
)
def test_a_private_name_that_is_gone_is_named(function, path, monkeypatch):
    function()
    monkeypatch.delattr(f"jax._src.{path}")
    with pytest.raises(RuntimeError, match=f"{CHANGED}.*{path}"):
        function()


def test_an_unknown_count_of_devices_is_not_taken_for_one():
    with pytest.raises(RuntimeError, match=CHANGED):
        compat.device_count(SimpleNamespace(module_context=SimpleNamespace(axis_context=object())))


def test_frames_end_where_the_trace_began(monkeypatch):
    def traced(x):
        return jax.lax.sin(x)

    frames = jax.make_jaxpr(traced)(1.0).eqns[0].source_info.traceback.frames
    inside = [frame for frame in compat.frames_within_trace(frames) if frame.file_name == __file__]
    assert [frame.function_name.rpartition(".")[2] for frame in inside] == ["traced"]
    monkeypatch.setattr(compat, "_TRACING_FUNCTION", "renamed")
    compat._check_tracing_frame.cache_clear()
    with pytest.raises(RuntimeError, match=CHANGED):
        compat.frames_within_trace(frames)


def test_a_step_that_leaves_its_scan_is_noticed():
    with pytest.raises(RuntimeError, match=CHANGED):
        compat.check_stays_in_scan(jax.lax.sin_p, jax.lax.sin)
