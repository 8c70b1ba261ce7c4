"""The gradient of a Flax CNN over images ten times the budget, against a hand-written loop over batches.

Both read one `.npy` file. The loop maps it, and adds up the gradients of one compiled call for each batch.
"""

import importlib

import numpy as np

from bench.harness.job import Job, import_ooc

IMAGES, SIDE, MEMORY, BATCH = 26_112, 32, 32_000_000, 64


def _set_up():
    """JAX, the parameters, and the gradient of the mean loss as a function of them, images and labels."""
    jax, example = map(importlib.import_module, ("jax", "examples.image_classifier"))
    network = example.Network()

    def gradient(parameters, images, labels):
        return jax.grad(example.loss, has_aux=True)(parameters, network, images, labels)[0]

    return jax, example.initial_state(network, SIDE)[0], gradient


def _flat(jax, tree):
    return lambda: np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def _in_a_loop(folder):
    jax, parameters, gradient = _set_up()
    images, labels = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("images", "labels"))

    @jax.jit
    def added(total, parameters, x, y):
        return jax.tree.map(lambda a, b: a + b * len(x) / len(images), total, gradient(parameters, x, y))

    def run():
        total = jax.tree.map(np.zeros_like, parameters)
        for start in range(0, len(images), BATCH):
            total = added(total, parameters, images[start : start + BATCH], labels[start : start + BATCH])
        return _flat(jax, jax.block_until_ready(total))

    return run


def job(scale):
    count, memory = max(round(IMAGES * scale**2 / BATCH), 1) * BATCH, max(round(MEMORY * scale**2), 8_000_000)

    def prepare(folder):
        ooc, stripes = import_ooc(), importlib.import_module("examples.image_classifier").stripes
        for name, x in zip(("images", "labels"), ooc.jit(lambda: stripes(count, SIDE))(), strict=True):
            x.store(folder / f"{name}.npy", overwrite=True, memory=memory)

    def in_ooc(folder):
        ooc, (jax, parameters, gradient) = import_ooc(), _set_up()
        jitted, data = ooc.jit(gradient), [ooc.open(folder / f"{name}.npy") for name in ("images", "labels")]
        return lambda: _flat(jax, ooc.compute(jitted(parameters, *data), memory=memory))

    title, target = "a Flax CNN's gradient over 321 MB of images, 32 MB", {"JAX": 1 / 1.5}
    tools = {"ooc": in_ooc, "JAX": _in_a_loop}
    return Job("cnn", title, prepare, tools, target, warm=True, repeats=1, repeat_targets=target)
