"""The example recovers the model that generated its data."""

import runpy

import numpy as np

from tests.support.folders import ROOT

EXAMPLE = ROOT / "examples" / "variational_inference.py"


def test_the_example_recovers_its_model(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    # The rows changed between flushes exceed the half of the budget that may hold them.
    truth, model = example["main"]([str(tmp_path), "--rows", "3000", "--epochs", "20", "--memory", "200kB"])
    loadings, noise = np.asarray(model["loadings"]), float(np.exp(model["log_noise"]))

    covariance = truth.T @ truth
    assert np.linalg.norm(loadings.T @ loadings - covariance) < 0.1 * np.linalg.norm(covariance)
    assert abs(noise - example["NOISE"]) < 0.02

    # Given the model, each row's exact posterior is known.
    precision = np.eye(len(loadings)) + loadings @ loadings.T / noise**2
    exact = np.linalg.solve(precision, loadings @ np.load(tmp_path / "data.npy").T / noise**2).T
    assert np.sqrt(np.mean((np.load(tmp_path / "means.npy") - exact) ** 2)) < 0.05
    scales = np.load(tmp_path / "scales.npy")
    np.testing.assert_allclose(np.median(scales @ scales.mT, axis=0) @ precision, np.eye(3), atol=0.05)
