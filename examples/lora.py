"""Fine-tune GPT-2 on a text with LoRA and dropout, in a fifth of the memory that its weights take.

The published weights stay in their file. Every step is saved, so after a kill the same command carries on
from the last whole step. At the end FOLDER/adapters.safetensors is ready for `generate.py --adapters`.

    python examples/lora.py TEXT_FILE FOLDER --model distilbert/distilgpt2 --steps 20

It needs the packages `optax`, `tokenizers>=1` and `huggingface-hub`.
"""

import argparse
import itertools
from pathlib import Path

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ooc

DROPOUT = 0.1
OPTIMIZER = optax.adamw(2e-3)


def initial_state(weights, key, rank):
    """Each layer's attention gets `down @ up` added to its matrix. That starts at zero."""
    adapters = {}
    for i in range(gpt2.depth(weights)):
        name, layer_key = f"h.{i}.attn.c_attn", jax.random.fold_in(key, i)
        rows, columns = weights[f"{name}.weight"].shape
        adapters[f"{name}.down"] = jax.random.normal(layer_key, (rows, rank)) / rows**0.5
        adapters[f"{name}.up"] = jnp.zeros((rank, columns))
    return {"step": 0, "loss": jnp.float32(0), "adapters": adapters, "adam": OPTIMIZER.init(adapters)}


def batch(tokens, step, size, length):
    """The passages of one step, which depend on its number alone. Each has one more token, as a target."""
    starts = np.random.default_rng(step).integers(len(tokens) - length, size=(size, 1))
    return tokens[starts + np.arange(length + 1)]


def loss(adapters, weights, passages, key):
    uses = itertools.count()

    def drop(x):
        kept = jax.random.bernoulli(jax.random.fold_in(key, next(uses)), 1 - DROPOUT, x.shape)
        return jnp.where(kept, x / (1 - DROPOUT), 0)

    scores = gpt2.logits(weights | adapters, passages[:, :-1], drop)
    return optax.softmax_cross_entropy_with_integer_labels(scores, passages[:, 1:]).mean()


def train_step(state, weights, passages):
    """Ordinary JAX, which `jax.jit` could run if it fitted in memory."""
    key = jax.random.fold_in(jax.random.key(1), state["step"])
    value, gradients = jax.value_and_grad(loss)(state["adapters"], weights, passages, key)
    updates, adam = OPTIMIZER.update(gradients, state["adam"], state["adapters"])
    adapters = optax.apply_updates(state["adapters"], updates)
    return {"step": state["step"] + 1, "loss": value, "adapters": adapters, "adam": adam}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a folder, or a name on the hub")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="the tokens in a passage")
    parser.add_argument("--memory", help="by default, a fifth of the weights")
    options = parser.parse_args(arguments)

    model = gpt2.files(options.model)
    weights, tokenizer = gpt2.parameters(ooc.load(model)), gpt2.tokenizer(model)
    tokens = np.int32(tokenizer.encode(options.text.read_text("utf-8")).ids)
    if options.length > (longest := min(len(tokens) - 1, len(weights["wpe.weight"]))):
        parser.error(f"With this text and model, --length can be {longest} at most.")

    options.folder.mkdir(parents=True, exist_ok=True)
    path, step = options.folder / "state.zarr", ooc.jit(train_step)
    with ooc.config(memory=options.memory or sum(x.nbytes for x in weights.values()) // 5):
        start = ooc.jit(initial_state, static_argnums=2)(weights, jax.random.key(0), options.rank)
        state = ooc.load(path, like=start) if path.exists() else ooc.save(path, start)
        for number in range(int(state["step"]), options.steps):
            passages = batch(tokens, number, options.batch, options.length)
            state = ooc.save(path, step(state, weights, passages), overwrite=True)
            print(f"step {number}: loss {float(state['loss']):.6f}", flush=True)
        ooc.save(options.folder / "adapters.safetensors", state["adapters"], overwrite=True)


if __name__ == "__main__":
    main()
