"""Models through `ooc.jit`, against `jax.jit` with everything in memory.

At full size the weights are the published ones, from the Hugging Face hub. At other sizes they are random.
JAX has its operands in memory before it is timed, and ooc reads them from their files in every call.
"""

import functools
import importlib
import itertools
import os
import shutil

import numpy as np

from bench.harness.job import Job, import_ooc

_WEIGHTS = "model.safetensors"


def _gpt2():
    return importlib.import_module("bench.jobs.gpt2")


def _tools():
    """JAX and ooc, with their imports done."""
    importlib.import_module("jax.numpy").zeros(1)
    ooc = import_ooc()
    for name in ("jit", "save", "load"):
        getattr(ooc, name)
    return importlib.import_module("jax"), ooc


def _write_weights(repository, scale, folder):
    if scale == 1:
        hub = importlib.import_module("huggingface_hub")
        shutil.copyfile(hub.hf_hub_download(repository, _WEIGHTS), folder / _WEIGHTS)
    else:
        weights = _gpt2().random_parameters(layers=3, width=64 * round(max(12 * scale, 1)))
        importlib.import_module("safetensors.numpy").save_file(weights, folder / _WEIGHTS)


def _weights_in_memory(folder):
    tensors = importlib.import_module("safetensors.numpy").load_file(folder / _WEIGHTS)
    return importlib.import_module("jax").device_put(_gpt2().parameters(tensors))


def _batches(shape):
    """Other tokens for each call, so that no tool can remember an answer."""
    return (np.random.default_rng(seed).integers(0, 1000, shape, np.int32) for seed in itertools.count())


def _forward(name, title, function, shape, memory, scale, **targets):
    def in_ooc(folder):
        ooc, batches = _tools()[1], _batches(shape)
        weights = _gpt2().parameters(ooc.load(folder / _WEIGHTS))
        forward = ooc.jit(getattr(_gpt2(), function))
        return lambda: forward(weights, next(batches)).compute(memory=memory).ravel

    def in_jax(folder):
        weights, batches = _weights_in_memory(folder), _batches(shape)
        forward = _tools()[0].jit(getattr(_gpt2(), function))
        return lambda: np.asarray(forward(weights, next(batches))).ravel

    prepare = functools.partial(_write_weights, "openai-community/gpt2", scale)
    return Job(name, title, prepare, {"ooc": in_ooc, "JAX": in_jax}, warm=True, **targets)


def _adamw(memory, scale):
    """Each step starts from what the one before wrote. JAX reads and writes its state as one plain file."""

    def prepare(folder):
        _write_weights("distilbert/distilgpt2", scale, folder)

    def in_ooc(folder):
        ooc, batches, path = _tools()[1], _batches((1, 64)), folder / "state.zarr"
        weights = _gpt2().parameters(ooc.load(folder / _WEIGHTS))
        moments = ooc.jit(_gpt2().OPTIMISER.init)(weights)
        state = ooc.save(path, (weights, moments, 0.0), overwrite=True, memory=memory)
        step, paths = ooc.jit(_gpt2().training_step), itertools.cycle([folder / "next.zarr", path])

        def run():
            nonlocal state
            state = ooc.save(next(paths), step(*state[:2], next(batches)), overwrite=True, memory=memory)
            return lambda loss=state[2]: np.ravel(loss)

        return run

    def in_jax(folder):
        jax, batches, path = _tools()[0], _batches((1, 64)), folder / "state.bin"
        weights = _weights_in_memory(folder)
        leaves, layout = jax.tree.flatten((weights, _gpt2().OPTIMISER.init(weights)))
        buffers, step = [np.array(x) for x in leaves], jax.jit(_gpt2().training_step)

        def write(arrays):
            with open(path, "wb") as file:
                for x in arrays:
                    file.write(np.asarray(x).data)
                file.flush()
                os.fsync(file.fileno())

        def run():
            with open(path, "rb") as file:
                for buffer in buffers:
                    file.readinto(buffer.data)
            *state, loss = step(*layout.unflatten(buffers), next(batches))
            write(jax.tree.leaves(state))
            return lambda: np.ravel(loss)

        write(buffers)
        return run

    title = "an AdamW step of distilgpt2, 64 tokens, 100 MB"
    tools = {"ooc": in_ooc, "JAX": in_jax}
    return Job("adamw", title, prepare, tools, warm=True, repeats=3, repeat_targets={"JAX": 1 / 1.5})


def _attention(name, title, length, memory, *, differentiated, **targets):
    def prepare(folder):
        for seed, operand in enumerate("qkv"):
            values = np.random.default_rng(seed).standard_normal((length, 64), np.float32)
            np.save(folder / f"{operand}.npy", values)

    def function(jax):
        def attend(q, k, v):
            return jax.nn.softmax(q @ k.T / 8) @ v

        gradient = jax.grad(lambda *operands: (attend(*operands) ** 2).sum(), (0, 1, 2))
        return gradient if differentiated else lambda *operands: (attend(*operands),)

    def in_ooc(folder):
        jax, ooc = _tools()
        jitted, operands = ooc.jit(function(jax)), [ooc.open(folder / f"{x}.npy") for x in "qkv"]
        return lambda: functools.partial(np.ravel, ooc.compute(*jitted(*operands), memory=memory))

    def in_jax(folder):
        jax = _tools()[0]
        jitted = jax.jit(function(jax))
        operands = [jax.device_put(np.load(folder / f"{x}.npy")) for x in "qkv"]
        return lambda: functools.partial(np.ravel, jax.block_until_ready(jitted(*operands)))

    return Job(name, title, prepare, {"ooc": in_ooc, "JAX": in_jax}, warm=True, repeats=3, **targets)


def jobs(scale):
    def memory(megabytes):
        return round(megabytes * 1e6 * max(scale**2, 0.1))

    length = round(16000 * scale)
    return [
        _forward(
            "gpt2",
            "GPT-2's logits, 64 tokens, 100 MB",
            "logits",
            (1, 64),
            memory(100),
            scale,
            repeats=7,
            targets={"JAX": 1 / 4},
            repeat_targets={"JAX": 1 / 3},
        ),
        _forward(
            "gpt2-batch",
            "GPT-2's losses, 8 x 256 tokens, 256 MB",
            "losses",
            (8, 256),
            memory(256),
            scale,
            repeats=2,
            repeat_targets={"JAX": 1 / 1.4},
        ),
        _adamw(memory(100), scale),
        _attention(
            "attention",
            "softmax(q @ k.T / 8) @ v, 16,000 x 64, 64 MB",
            length,
            memory(64),
            differentiated=False,
            repeat_targets={"JAX": 1 / 1.3},
        ),
        _attention("attention-gradient", "its gradient", length, memory(64), differentiated=True),
    ]
