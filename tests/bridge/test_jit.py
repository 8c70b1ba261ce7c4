"""What `ooc.jit` takes and returns, when it traces again, and what it refuses."""

import dataclasses
import functools
import gc
import inspect
import itertools
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ooc
from ooc.bridge import fallback, tracing

X = np.arange(12, dtype=np.float32).reshape(3, 4)
SCALE = 2.0


@pytest.mark.parametrize("x64", [False, True])
def test_results_have_the_types_that_jax_gives(x64):
    def f(half, wide, count, rate):
        return {
            "weak": half * rate,
            "product": half @ half.T,
            "wide": wide + 1,
            "mean": count.mean(),
            "no": None,
        }

    arguments = X.astype(jnp.bfloat16), X.astype(np.float64) / 3, X.astype(np.int64)
    with jax.enable_x64(x64):
        lazy, expected = ooc.jit(f)(*map(ooc.asarray, arguments), rate=0.5), jax.jit(f)(*arguments, rate=0.5)
    (found,) = ooc.compute(lazy)
    assert found.pop("no") is None
    for name, value in found.items():
        np.testing.assert_array_equal(value, np.asarray(expected[name]), strict=True)


def test_a_weak_type_lasts_from_step_to_step(tmp_path):
    def step(state):
        return {"w": state["w"] * state["rate"], "rate": state["rate"] / 2}

    start = {"w": X.astype(jnp.bfloat16), "rate": 0.5}
    state = ooc.persist(ooc.jit(step)(ooc.save(tmp_path / "first.zarr", start)))
    ooc.save(tmp_path / "second.zarr", ooc.jit(step)(state))
    state = ooc.load(tmp_path / "second.zarr")
    expected = jax.jit(step)(jax.jit(step)(jax.jit(step)(start)))
    np.testing.assert_array_equal(ooc.jit(step)(state)["w"].compute(), np.asarray(expected["w"]), strict=True)
    state["rate"] *= np.float32(2)
    assert ooc.jit(step)(state)["w"].dtype == np.float32


@pytest.mark.parametrize("memory", ["1MB", "4kB"])
def test_an_operator_inside_is_lazy_at_any_size(memory):
    w = np.random.default_rng(0).standard_normal((4, 300), np.float32)
    op = ooc.operator(w, memory=memory)
    gradient = jax.grad(lambda x, m: jnp.tanh(x @ m / 9).sum())
    np.testing.assert_allclose(ooc.jit(gradient)(ooc.asarray(X), op), gradient(X, w), rtol=1e-4, atol=1e-5)
    assert ooc.jit(gradient)(ooc.ones((10**9, 4), np.float32), op).shape == (10**9, 4)


def test_a_recorder_inside_gets_an_entry_for_each_call(tmp_path):
    with ooc.recorder(tmp_path / "run.zarr") as record:
        f = ooc.jit(jax.grad(lambda x: record("squares", x**2).sum()))
        for scale in (1, 2):
            f(ooc.asarray(X) * scale)
        with pytest.raises(ooc.MemoryBudgetError, match=r"ooc_record.*ooc\.save"):
            f(ooc.ones((10**9, 4), np.float32))
    np.testing.assert_array_equal(ooc.load(tmp_path / "run.zarr")["squares"], [X**2, 4 * X**2])


def test_the_gradient_of_an_integer_is_float0():
    _, gradient = ooc.jit(jax.grad(lambda x, i: x[i].sum(), (0, 1), allow_int=True))(X, np.arange(2))
    assert (gradient.shape, gradient.dtype) == ((2,), jax.dtypes.float0)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_keys_go_in_and_come_out(make_key):
    def dropout(key, x):
        key, own = jax.random.split(key)
        return key, x * jax.random.bernoulli(own, 0.5, x.shape)

    key, dropped = ooc.compute(*ooc.jit(dropout)(make_key(3), ooc.asarray(X)))
    expected_key, expected = dropout(make_key(3), X)
    assert key.dtype == expected_key.dtype and jnp.all(key == expected_key)
    np.testing.assert_array_equal(dropped, expected)


@pytest.mark.parametrize("static", [{"static_argnums": 1}, {"static_argnames": "axis"}])
def test_one_trace_for_each_shape_and_static_value(static):
    traces = []

    @ooc.jit(**static)
    def total(x, axis, scale=1):
        traces.append(axis)
        return x.sum(axis) * scale

    for _ in range(2):
        assert total(X, 0).shape == (4,)
        assert total(X + 1, 1).shape == (3,)
        assert total(X[:2], 1).shape == (2,)
    assert traces == [0, 1, 1]
    np.testing.assert_array_equal(total(X, axis=1, scale=2), 2 * X.sum(1))


@dataclasses.dataclass(eq=False)
class Model:
    scale: float

    @functools.partial(ooc.jit, static_argnums=0)
    def apply(self, x):
        return x * self.scale

    def __call__(self, x):
        return x - self.scale


def test_leaves_that_are_no_arrays_pass_through():
    traces, model, axes = [], Model(2.0), {0}

    @ooc.jit(donate_argnames="tree")
    def f(tree):
        traces.append(tree["name"])
        scaled = tree["act"](tree["x"]).astype(tree["type"]) * tree["model"].scale
        return {**tree, "x": scaled.sum(tuple(tree["axes"])), "note": "new"}

    tree = {
        "x": ooc.asarray(X),
        "act": jnp.sin,
        "name": "a",
        "type": np.float32,
        "model": model,
        "axes": axes,
    }
    found = [f(tree), f(tree), f(tree | {"act": jnp.cos, "name": "b"})]
    assert traces == ["a", "b"] and found[1] | {"x": 0} == tree | {"x": 0, "note": "new"}
    model.scale = 3.0
    found.append(f(tree))
    axes.add(1)
    found.append(f(tree))
    sines = np.sin(X).sum(0)
    for result, x in zip(
        found, [2 * sines, 2 * sines, 2 * np.cos(X).sum(0), 3 * sines, 3 * sines.sum()], strict=True
    ):
        np.testing.assert_allclose(result["x"], x, rtol=1e-4, atol=1e-5)


def test_a_change_to_anything_closed_over_is_noticed(monkeypatch):
    host, device, settings, model = np.ones(4), jnp.ones(4), {"shift": 0.0}, Model(1.0)

    def helper(x):
        return x * SCALE + settings["shift"]

    def plain(x):
        return jnp.sum(helper(x) * host * device * model.scale + host.sum())

    f = ooc.jit(jax.value_and_grad(plain))

    def check():
        assert float(f(X)[0]) == pytest.approx(float(plain(X)))
        np.testing.assert_array_equal(model.apply(X), X * model.scale)

    check()
    host[0] = 5
    check()
    device = device * 3
    check()
    settings["shift"] = 7.0
    check()
    model.scale = 4.0
    check()
    monkeypatch.setitem(globals(), "SCALE", 9.0)
    check()


def test_a_change_under_a_custom_derivative_is_noticed():
    slope, f = [1.0], jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * slope[0],))
    gradient = ooc.jit(jax.grad(f))
    assert float(gradient(0.0)) == 1
    slope[0] = 3.0
    assert float(gradient(0.0)) == 3


def test_a_new_scalar_argument_gives_the_same_plan():
    f = ooc.jit(lambda x, t: x * 2 + t)
    assert len({ooc.explain(f(X, t)).stages[0].program for t in (1.0, 2.0, 3.0)}) == 1


def test_a_lazy_result_keeps_the_small_arrays_that_it_was_given():
    argument, closed = X.copy(), X.copy()
    lazy = ooc.jit(lambda x: x + closed)(argument)
    argument[:] = closed[:] = -1
    np.testing.assert_array_equal(lazy, 2 * X)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: object


def closing_over(w, jit):
    count, frozen, namespace = itertools.count(1), Frozen(w), types.SimpleNamespace(w=w)

    def scaled(x, scale=w):
        return x * scale

    return {
        "operator": lambda x: w * x,
        "function": lambda x: jnp.dot(x, w.T),
        "result": lambda x: w,
        "index": lambda x: w[x.argmax() % 3],
        "default": scaled,
        "partial": functools.partial(jnp.subtract, w),
        "attribute": Model(w).__call__,
        "slot": lambda x: x * frozen.w,
        "namespace": lambda x: x * namespace.w,
        "run once": lambda x: next(count) * jnp.dot(x, w.T),
        "container": (lambda held: lambda x: x * held[0][1] + held[0]["w"])([{1: 2 * w, "w": w}]),
        "jitted": jax.grad(jit(lambda x: jnp.sin(x * w).sum())),
        "jitted by JAX": jax.vmap(jax.jit(lambda row: w @ row)),
        "loop": lambda x: lax.fori_loop(0, 3, lambda i, x: x + w[i], x),
    }


@pytest.mark.parametrize("way", closing_over(X, jax.jit))
def test_a_closed_over_lazy_array_is_traced(way):
    found = ooc.jit(closing_over(ooc.asarray(X + 1), ooc.jit)[way])(X)
    expected = jax.jit(closing_over(jnp.asarray(X + 1), jax.jit)[way])(X)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_a_closed_over_lazy_array_may_change_without_a_new_trace(monkeypatch):
    traces, counts, shift = [], [], ooc.asarray(X)
    f = ooc.jit(lambda x: traces.append(x.shape) or x * SCALE + shift)
    for step in range(3):
        monkeypatch.setitem(globals(), "SCALE", ooc.asarray(X + step))
        np.testing.assert_array_equal(f(X), X * (X + step) + X * 2**step)
        shift *= 2
        counts.append(len(traces))
    assert counts[0] == counts[-1]
    shift = ooc.ones(4, np.int32)
    np.testing.assert_array_equal(f(X), X * (X + 2) + 1)


def test_a_function_may_ask_for_the_values_of_a_closed_over_lazy_array():
    w = ooc.asarray(X)
    for f in (
        lambda x: x * float(w.max()),
        lambda x: x * w.compute().max(),
        lambda x: x * w.to_jax().max(),
        lambda x: x * w[w > 1].max().item(),
    ):
        np.testing.assert_array_equal(ooc.jit(f)(X), X * X.max())
    with pytest.raises(TypeError, match="contracting dimensions"):
        ooc.jit(lambda x: jnp.dot(x, w))(X)


@pytest.mark.parametrize("options", [{}, {"device_memory": "1MB"}])
def test_a_closed_over_lazy_array_is_refused_or_current(options):
    w = ooc.asarray(X.copy())

    class Weights:
        value = w

    with pytest.raises(TypeError, match=r"closes over an ooc\.Array.*as an argument"):
        ooc.jit(lambda x: x * Weights.value)(X)
    converted = ooc.jit(lambda x: x * np.asarray(w))
    with ooc.config(**options):
        converted(X)
    w += 1
    np.testing.assert_array_equal(converted(X), X * (X + 1))


def looped(weights):
    inner = jax.jit(lambda x: x * weights)
    return lambda x: lax.fori_loop(0, 20, lambda _, x: jnp.sin(inner(x)), x)


def test_a_loop_pickles_and_is_identified_by_its_hidden_constants():
    x, weights = ooc.asarray(np.ones(2000, np.float32)), np.ones(2000, np.float32)
    changed = np.where(np.arange(2000) == 1000, np.float32(2), weights)
    first = ooc.jit(looped(weights))(x)
    again, other = (ooc.jit(looped(w))(x) for w in (weights.copy(), changed))
    assert first._node.kernel == again._node.kernel != other._node.kernel
    np.testing.assert_allclose(pickle.loads(pickle.dumps(other)), looped(changed)(weights), rtol=1e-5)


def test_effects_happen_once_during_the_call():
    seen = []

    def f(x):
        jax.debug.callback(lambda total: seen.append(float(total)), x.sum())
        return x

    ooc.jit(f)(ooc.asarray(X)).compute()
    assert seen == [X.sum()]


def test_a_jitted_function_can_be_called_in_another():
    inner = ooc.jit(lambda x: jnp.sum(x**2))
    np.testing.assert_array_equal(ooc.jit(jax.grad(lambda x: inner(x) + inner(X)))(ooc.asarray(X)), 2 * X)
    with pytest.raises(TypeError, match=r"ooc\.jit\(jax\.grad\(f\)\)"):
        jax.grad(ooc.jit(lambda x, w: (x * w).sum()))(X, ooc.asarray(X))


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: jnp.convolve(x[:9999].ravel(), x.ravel()), "conv_general_dilated.*shorter"),
        (jax.jit(lambda x: jnp.linalg.cholesky(x)), r"cholesky.*ooc\.linalg"),
    ],
)
def test_a_primitive_that_does_not_fit_is_named_with_its_line(f, words):
    with pytest.raises(ooc.MemoryBudgetError, match=words) as caught:
        ooc.jit(f)(ooc.ones((20_000, 20_000), np.float32)).sum().compute(memory="100MB")
    assert f"test_jit.py:{inspect.unwrap(f).__code__.co_firstlineno}," in str(caught.value)


def test_an_unused_primitive_need_not_fit():
    f = ooc.jit(lambda x: (jnp.fft.fft(x.ravel()), x.sum(0))[1])
    assert f(ooc.ones((2000, 99), np.float32)).compute(memory="100kB").tolist() == [2000] * 99


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="donate_argnums"):
        ooc.jit(lambda x: x, donate_argnums=1)
    with pytest.raises(TypeError, match=r"result\['model'\].* Model.*no pytree"):
        ooc.jit(lambda x: {"model": Model(x + 1)})(X)
    with pytest.raises(TypeError, match=r"no pytree, holds an ooc\.Array"):
        ooc.jit(lambda model: jnp.sin(model.scale))(Model(ooc.asarray(X)))
    with pytest.raises(ValueError, match="not hashable"):
        ooc.jit(lambda x: x, static_argnums=0)([1])
    with pytest.raises(ValueError, match="static_argnames"):
        ooc.jit(lambda x: x, static_argnames="y")
    with pytest.raises(ValueError, match="static_argnums"):
        ooc.jit(lambda x: x, static_argnums=1)
    with pytest.raises(TypeError, match="takes a function"):
        ooc.jit(3)


def test_calls_of_many_shapes_keep_few_traces_and_programs(monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_TRACES", 4)
    f, own = ooc.jit(lambda x: jax.pure_callback(np.negative, x, x)), jax.jit(jnp.sin)
    own(X)

    def programs_after(lengths):
        for length in lengths:
            assert f(np.ones(length, np.float32))[0].compute() == -1
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    full = programs_after(range(1, fallback._MOST_COMPILED + 2))
    assert programs_after(range(100, 108)) <= full
    assert len(f._ooc_traces._traces) == 4 and own._cache_size() == 1


@pytest.mark.parametrize(("steps", "kept"), [(1, 8), (20, 4), (200, 3)])
def test_fewer_traces_are_kept_of_a_long_function(monkeypatch, steps, kept):
    monkeypatch.setattr(tracing, "_MOST_EQUATIONS", 100)
    f = ooc.jit(jax.jit(lambda x: functools.reduce(lambda x, _: lax.sin(x), range(steps), x)))
    for length in range(1, 9):
        f(np.ones(length, np.float32))
    assert len(f._ooc_traces._traces) == kept
