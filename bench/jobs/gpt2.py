"""What the benchmark does with the GPT-2 of `examples/`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples.gpt2 import logits as logits
from examples.gpt2 import parameters as parameters

OPTIMISER = optax.adamw(1e-4)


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


def losses(weights, tokens):
    """For each token, how badly the model foresees the next. The last is paired with the first."""
    return optax.softmax_cross_entropy_with_integer_labels(logits(weights, tokens), jnp.roll(tokens, -1, 1))


def training_step(weights, state, tokens):
    loss, gradient = jax.value_and_grad(lambda w: losses(w, tokens).mean())(weights)
    updates, state = OPTIMISER.update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state, loss
