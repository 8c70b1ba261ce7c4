"""Train a Flax CNN by the exact gradient over an image set that is ten times the memory budget.

The loss is written for all the images at once, as it would be for `jax.jit`. ooc streams them past the
network and sums the gradient, so no activation goes to disk and there is no batch size to choose.

    python examples/image_classifier.py FOLDER --images 26000 --memory 32MB
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import ooc

CLASSES = 4
OPTIMIZER = optax.adam(1e-3)


class Network(nn.Module):
    width: int = 16

    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(self.width, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.avg_pool(nn.relu(nn.Conv(2 * self.width, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(2 * self.width)(x.reshape(len(x), -1)))
        return nn.Dense(CLASSES)(x)


def stripes(count, side):
    """Noisy images of stripes, and for each the number of its stripes' direction."""
    label_key, phase_key, noise_key = jax.random.split(jax.random.key(0), 3)
    labels = jax.random.randint(label_key, (count,), 0, CLASSES)
    angle = (labels * jnp.pi / CLASSES)[:, None, None]
    across = jnp.cos(angle) * jnp.arange(side)[:, None] + jnp.sin(angle) * jnp.arange(side)
    waves = jnp.sin(across + 2 * jnp.pi * jax.random.uniform(phase_key, angle.shape))
    return waves[..., None] + jax.random.normal(noise_key, (count, side, side, 3)), labels


def loss(parameters, network, images, labels):
    """The mean loss, and the share of images that are classified right."""
    logits = network.apply(parameters, images)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(), (logits.argmax(1) == labels).mean()


def train_step(state, network, images, labels):
    """Ordinary JAX, which `jax.jit` could run if it fitted in memory."""
    parameters, adam = state
    figures, gradient = jax.value_and_grad(loss, has_aux=True)(parameters, network, images, labels)
    updates, adam = OPTIMIZER.update(gradient, adam)
    return (optax.apply_updates(parameters, updates), adam), figures


def initial_state(network, side):
    parameters = network.init(jax.random.key(1), jnp.zeros((1, side, side, 3)))
    return parameters, OPTIMIZER.init(parameters)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=26_000)
    parser.add_argument("--side", type=int, default=32)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--memory", default="32MB")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    network, step = Network(options.width), ooc.jit(train_step, static_argnums=1)
    with ooc.config(memory=options.memory):
        data = ooc.jit(stripes, static_argnums=(0, 1))(options.images, options.side)
        images, labels = ooc.save(options.folder / "images.zarr", data, overwrite=True)
        state = jax.jit(initial_state, static_argnums=(0, 1))(network, options.side)
        for number in range(options.steps):
            state, (value, accuracy) = ooc.compute(*step(state, network, images, labels))
            print(f"step {number}: loss {value:.6f}, accuracy {accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()
