"""GPT-2 in plain JAX, on a dict of weights with the names that its published files use.

`generate.py`, `lora.py` and the benchmark share it. Nothing in the model knows of ooc.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

HEAD_WIDTH = 64


def files(model):
    """The model's folder: `model` itself, or a download of the repository of that name on Hugging Face."""
    if not (folder := Path(model)).is_dir():
        from huggingface_hub import snapshot_download

        wanted = ["config.json", "tokenizer.json", "model*.safetensors*"]
        folder = Path(snapshot_download(model, allow_patterns=wanted))
    config = json.loads((folder / "config.json").read_text("utf-8"))
    if config.get("model_type") != "gpt2" or config["n_embd"] != HEAD_WIDTH * config["n_head"]:
        raise SystemExit(f"{model} is not a GPT-2 with attention heads of width {HEAD_WIDTH}.")
    return folder


def tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def parameters(tensors):
    """Without the causal masks that the files also hold, or the prefix that some give every name."""
    masks = (".attn.bias", ".attn.masked_bias")
    return {name.removeprefix("transformer."): x for name, x in tensors.items() if not name.endswith(masks)}


def depth(weights):
    return sum(name.endswith("ln_1.weight") for name in weights)


def _no_dropout(x):
    return x


def _dense(weights, name, x):
    y = x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
    return y + x @ weights[f"{name}.down"] @ weights[f"{name}.up"] if f"{name}.down" in weights else y


def _norm(weights, name, x):
    scaled = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _block(weights, name, x, attend, drop):
    batch, length, _ = x.shape
    parts = jnp.split(_dense(weights, f"{name}.attn.c_attn", _norm(weights, f"{name}.ln_1", x)), 3, -1)
    heads = attend(*(part.reshape(batch, length, -1, HEAD_WIDTH).swapaxes(1, 2) for part in parts))
    x += drop(_dense(weights, f"{name}.attn.c_proj", heads.swapaxes(1, 2).reshape(x.shape)))
    hidden = jax.nn.gelu(_dense(weights, f"{name}.mlp.c_fc", _norm(weights, f"{name}.ln_2", x)))
    return x + drop(_dense(weights, f"{name}.mlp.c_proj", hidden))


def _attention(q, k, v, visible, drop):
    scores = jnp.where(visible, q @ k.swapaxes(2, 3) / HEAD_WIDTH**0.5, -1e10)
    return drop(jax.nn.softmax(scores)) @ v


def _head(weights, x):
    return _norm(weights, "ln_f", x) @ weights["wte.weight"].T


def logits(weights, tokens, drop=_no_dropout):
    """For each of batch x length tokens, the scores of the next. `drop` applies dropout to an array."""
    length = tokens.shape[1]

    def attend(q, k, v):
        return _attention(q, k, v, jnp.tri(length, dtype=bool), drop)

    x = drop(weights["wte.weight"][tokens] + weights["wpe.weight"][:length])
    for i in range(depth(weights)):
        x = _block(weights, f"h.{i}", x, attend, drop)
    return _head(weights, x)


def empty_past(weights, length):
    """Room for each layer's keys and values at `length` positions."""
    table = weights["wte.weight"]
    shape = 1, table.shape[1] // HEAD_WIDTH, length, HEAD_WIDTH
    return [[np.zeros(shape, table.dtype) for _ in "kv"] for _ in range(depth(weights))]


def next_logits(weights, past, tokens, start):
    """The scores of what follows `tokens`, which stand from `start` on, and `past` with them added.

    `past` keeps its shape and `start` is traced, so one program serves for every position.
    """
    positions, updated = start + jnp.arange(len(tokens)), []

    def attend(q, *new):
        old = past[len(updated)]
        k, v = (jax.lax.dynamic_update_slice_in_dim(a, b, start, 2) for a, b in zip(old, new, strict=True))
        updated.append([k, v])
        return _attention(q, k, v, jnp.arange(k.shape[2]) <= positions[:, None], _no_dropout)

    x = (weights["wte.weight"][tokens] + weights["wpe.weight"][positions])[None]
    for i in range(depth(weights)):
        x = _block(weights, f"h.{i}", x, attend, _no_dropout)
    return _head(weights, x[0, -1]), updated
