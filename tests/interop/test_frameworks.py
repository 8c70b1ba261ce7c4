"""Models of Flax and Equinox are initialised, trained, saved and restored, though they exceed the budget."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

import ooc
from ooc.namespace.tree_description import is_typed_key

pytestmark = pytest.mark.usefixtures("quick_compiles")

BUDGET, WORDS, WIDTH = 64_000, 160, 64
TOKENS, LABELS = np.random.default_rng(0).integers(WORDS, size=(2, 8), dtype=np.int32)
# Its update is in proportion to the gradient, so that a wrong one shows.
OPTIMISER = optax.sgd(0.1, momentum=0.9)


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.BatchNorm(use_running_average=False)(nn.Embed(WORDS, WIDTH)(tokens))
        return nn.Dense(WORDS)(nn.Dropout(0.2, deterministic=False)(nn.relu(x)))


class LinenState(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


LINEN = Linen()


def linen_start(key):
    return LinenState.create(apply_fn=LINEN.apply, tx=OPTIMISER, key=key, **LINEN.init(key, TOKENS))


def linen_step(state, tokens):
    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        rngs = {"dropout": jax.random.fold_in(state.key, state.step)}
        logits, changed = state.apply_fn(variables, tokens, rngs=rngs, mutable="batch_stats")
        return cross_entropy(logits), changed

    (value, changed), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **changed), value


def flax_nnx():
    """It uses JAX's private names, and so fails to import for a while after some of JAX's releases."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@functools.cache
def nnx_class():
    nnx = flax_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.BatchNorm(WIDTH, rngs=rngs)
            self.dropout, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(WIDTH, WORDS, rngs=rngs)

        def __call__(self, tokens):
            return self.head(self.dropout(nnx.relu(self.norm(self.embed(tokens)))))

    return Model


def nnx_start(key):
    nnx = flax_nnx()
    model = nnx_class()(nnx.Rngs(key))
    return model, nnx.Optimizer(model, OPTIMISER, wrt=nnx.Param)


def nnx_step(state, tokens):
    model, optimizer = state
    value, grads = flax_nnx().value_and_grad(lambda model: cross_entropy(model(tokens)))(model)
    optimizer.update(model, grads)
    return (model, optimizer), value


def equinox_start(key):
    keys = jax.random.split(key, 3)
    layers = [eqx.nn.Embedding(WORDS, WIDTH, key=keys[0]), eqx.nn.LayerNorm(WIDTH), eqx.nn.Lambda(jnp.tanh)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.2), eqx.nn.Linear(WIDTH, WORDS, key=keys[1])])
    return model, OPTIMISER.init(eqx.filter(model, eqx.is_array)), keys[2]


def equinox_step(state, tokens):
    model, moments, key = state
    keys = jax.random.split(key, len(tokens) + 1)
    loss = eqx.filter_value_and_grad(lambda model: cross_entropy(jax.vmap(model)(tokens, key=keys[1:])))
    value, grads = loss(model)
    updates, moments = OPTIMISER.update(grads, moments)
    return (eqx.apply_updates(model, updates), moments, keys[0]), value


FRAMEWORKS = {
    "linen": (linen_start, linen_step, jax.jit),
    "nnx": (nnx_start, nnx_step, jax.jit),
    "equinox": (equinox_start, equinox_step, eqx.filter_jit),
}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if isinstance(theirs, jax.Array) and not is_typed_key(theirs):
            np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-4, atol=1e-5, strict=True)
        else:
            assert ours == theirs


@pytest.mark.parametrize(("start", "step", "jit"), FRAMEWORKS.values(), ids=FRAMEWORKS)
def test_a_model_is_initialised_trained_and_restored(start, step, jit, tmp_path):
    assert 2 * 4 * WORDS * WIDTH > BUDGET
    path, key, in_ooc, in_jax = tmp_path / "state.zarr", jax.random.key(0), ooc.jit(step), jit(step)
    expected = jit(start)(key)
    with ooc.config(memory=BUDGET):
        fresh = ooc.jit(start)(key)
        state, _ = ooc.save(path, (fresh, 0.0))
        assert_same(state, expected)
        for _ in range(2):
            saved = ooc.save(path, in_ooc(state, TOKENS), overwrite=True)
            expected, loss = in_jax(expected, TOKENS)
            assert_same(saved, (expected, loss))
            state, _ = ooc.load(path, like=(fresh, 0.0))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_equinox_finds_the_parameters_of_a_restored_model(dtype, tmp_path):
    model = eqx.nn.Sequential([eqx.nn.Lambda(jnp.tanh), eqx.nn.Linear(3, 2, key=jax.random.key(0))])
    model = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, model), jnp.arange(3)
    ooc.save(path := tmp_path / "model.safetensors", model)
    restored = ooc.load(path, like=eqx.filter_eval_shape(lambda: model))
    for test in (eqx.is_array, eqx.is_array_like, eqx.is_inexact_array, eqx.is_inexact_array_like):
        assert jax.tree.structure(eqx.filter(restored, test)) == jax.tree.structure(eqx.filter(model, test))
    with pytest.raises(TypeError, match=r"ooc\.Array"):
        eqx.filter_grad(lambda layers: layers(jnp.ones(3)).sum())(restored[0])
    assert_same(ooc.jit(restored[0])(np.ones(3, "f4")), model[0](jnp.ones(3)))
    assert_same(ooc.jit(jax.vmap(restored[0]))(np.ones((2, 3), "f4")), jax.vmap(model[0])(jnp.ones((2, 3))))


def test_an_array_that_nnx_takes_for_static_is_not_lost(tmp_path):
    nnx = flax_nnx()

    class Shift(nnx.Module):
        def __init__(self, x):
            self.x = x

    with pytest.raises(TypeError, match=r"Shift.*nnx\.data"):
        ooc.jit(Shift)(ooc.ones(2))
    with pytest.raises(TypeError, match=r"Shift.*nnx\.data"):
        ooc.save(tmp_path / "shift.zarr", Shift(ooc.ones(2)))
    saved = ooc.save(tmp_path / "shift.zarr", ooc.jit(lambda x: Shift(nnx.data(x + 1)))(ooc.ones(2)))
    assert nnx.merge(*nnx.split(saved)).x.tolist() == [2, 2]
