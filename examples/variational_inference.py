"""Stochastic variational inference for factor analysis, with each row's parameters in `ooc.memmap`.

The model is z_i ~ N(0, I) and x_i ~ N(z_i W, noise² I). Row i has its own Gaussian posterior, whose
mean and Cholesky factor live in two tables on disk. A step touches a batch of rows and nothing else.

    python examples/variational_inference.py FOLDER --rows 1000000 --epochs 3
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ooc

FEATURES, FACTORS, NOISE = 24, 3, 0.5
FLUSH_EVERY = 100


def simulate(path, rows, memory):
    """Write data drawn from the model, and return its true loadings W."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(FACTORS, FEATURES))
    with ooc.memmap(path, mode="w+", shape=(rows, FEATURES), dtype=np.float32, memory=memory) as data:
        for start in range(0, rows, 4096):
            z = rng.normal(size=(min(4096, rows - start), FACTORS))
            data[start : start + len(z)] = z @ loadings + NOISE * rng.normal(size=(len(z), FEATURES))
    return loadings


def negative_elbo(model, mean, scale, x):
    """Summed over the batch. The model is linear, so the expectations have a closed form."""
    squares = jnp.sum((x - mean @ model["loadings"]) ** 2) + jnp.sum((scale.mT @ model["loadings"]) ** 2)
    surprise = squares / (2 * jnp.exp(2 * model["log_noise"])) + x.size * model["log_noise"]
    log_volume = jnp.sum(jnp.log(jnp.diagonal(scale, axis1=1, axis2=2)))
    return surprise + (jnp.sum(mean**2) + jnp.sum(scale**2) - mean.size) / 2 - log_volume


def improve_rows(model, mean, x):
    """One natural-gradient step from where these rows were left."""
    loadings = model["loadings"] / jnp.exp(model["log_noise"])
    covariance = jnp.linalg.inv(jnp.eye(FACTORS) + loadings @ loadings.T)
    scale = jnp.broadcast_to(jnp.linalg.cholesky(covariance), (len(x), FACTORS, FACTORS))
    return mean - jax.grad(negative_elbo, 1)(model, mean, scale, x) @ covariance, scale


def fit(folder, epochs, batch, memory):
    """Return the fitted model. The posteriors are left in means.npy and scales.npy."""
    rng = np.random.default_rng(1)
    with ooc.config(memory=memory):  # One budget for the three tables.
        data = ooc.memmap(folder / "data.npy", mode="r")
        means = ooc.memmap(folder / "means.npy", mode="w+", shape=(len(data), FACTORS))
        scales = ooc.memmap(folder / "scales.npy", mode="w+", shape=(len(data), FACTORS, FACTORS))

    steps = max(epochs * len(data) // batch, 1)
    # A short memory for squared gradients, or the first, huge ones would slow the rest of the fit.
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, steps), b2=0.9)
    model = {"loadings": jnp.asarray(0.1 * rng.normal(size=(FACTORS, FEATURES))), "log_noise": jnp.zeros(())}
    state = optimizer.init(model)

    @jax.jit
    def step(model, state, mean, x):
        mean, scale = improve_rows(model, mean, x)
        loss, gradient = jax.value_and_grad(negative_elbo)(model, mean, scale, x)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, updates), state, mean, scale, loss / len(x)

    for number in range(1, steps + 1):
        rows = rng.choice(len(data), batch, replace=False)
        model, state, means[rows], scales[rows], loss = step(model, state, means[rows], data[rows])
        if number % FLUSH_EVERY == 0 or number == steps:
            ooc.flush(means, scales)  # A kill leaves both tables as at the same step.
            print(f"step {number}/{steps}: negative ELBO per row {loss:.3f}")
    return model


def main(argv=None):
    """Return the true loadings and the fitted model."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--memory", default="64MB")
    args = parser.parse_args(argv)

    args.folder.mkdir(parents=True, exist_ok=True)
    truth = simulate(args.folder / "data.npy", args.rows, args.memory)
    model = fit(args.folder, args.epochs, min(args.batch, args.rows), args.memory)

    # The loadings are identified only up to a rotation, which leaves WᵀW alone.
    fitted = np.asarray(model["loadings"])
    error = np.linalg.norm(fitted.T @ fitted - truth.T @ truth) / np.linalg.norm(truth.T @ truth)
    print(f"relative error of the covariance: {error:.3f}")
    print(f"noise: {np.exp(model['log_noise']):.3f} (true {NOISE})")
    return truth, model


if __name__ == "__main__":
    main()
