"""GPT-2 in plain JAX, on a dict of weights with the names that its published files use."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

_HEAD_WIDTH = 64
OPTIMISER = optax.adamw(1e-4)


def parameters(tensors):
    """Without the causal masks that the files also hold, or the prefix that some give every name."""
    masks = (".attn.bias", ".attn.masked_bias")
    return {name.removeprefix("transformer."): x for name, x in tensors.items() if not name.endswith(masks)}


def random_parameters(layers, width, vocabulary=1000, positions=256):
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    sides = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for i in range(layers):
        for name, (rows, columns) in sides.items():
            shapes[f"h.{i}.{name}.weight"] = rows * width, columns * width
            shapes[f"h.{i}.{name}.bias"] = (columns * width,)
    for norm in ["ln_f", *(f"h.{i}.ln_{k}" for i in range(layers) for k in (1, 2))]:
        shapes[f"{norm}.weight"] = shapes[f"{norm}.bias"] = (width,)
    rng = np.random.default_rng(0)
    return {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _norm(weights, name, x):
    scaled = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _attention(weights, name, x):
    batch, length, _ = x.shape
    parts = jnp.split(_dense(weights, f"{name}.c_attn", x), 3, -1)
    q, k, v = (part.reshape(batch, length, -1, _HEAD_WIDTH).swapaxes(1, 2) for part in parts)
    scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.swapaxes(2, 3) / _HEAD_WIDTH**0.5, -1e10)
    return _dense(weights, f"{name}.c_proj", (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape))


def logits(weights, tokens):
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for i in range(sum(name.endswith("ln_1.weight") for name in weights)):
        x += _attention(weights, f"h.{i}.attn", _norm(weights, f"h.{i}.ln_1", x))
        hidden = jax.nn.gelu(_dense(weights, f"h.{i}.mlp.c_fc", _norm(weights, f"h.{i}.ln_2", x)))
        x += _dense(weights, f"h.{i}.mlp.c_proj", hidden)
    return _norm(weights, "ln_f", x) @ weights["wte.weight"].T


def losses(weights, tokens):
    """For each token, how badly the model foresees the next. The last is paired with the first."""
    return optax.softmax_cross_entropy_with_integer_labels(logits(weights, tokens), jnp.roll(tokens, -1, 1))


def training_step(weights, state, tokens):
    loss, gradient = jax.value_and_grad(lambda w: losses(w, tokens).mean())(weights)
    updates, state = OPTIMISER.update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state, loss
