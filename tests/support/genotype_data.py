"""Real and generated genotypes for the genomics tests."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.folders import ROOT

REAL = ROOT.parent / "shared" / "data" / "genotypes"
needs_real_data = pytest.mark.skipif(not REAL.is_dir(), reason="../shared/data/genotypes is absent")


def plink_table(path):
    texts = dict.fromkeys(("#FID", "IID", "#IID", "#CHROM", "ID", "ALT_CTS"), str)
    return pd.read_csv(path, sep="\t", dtype=texts).rename(columns=lambda name: name.lstrip("#"))


def random_calls(samples, variants, seed=0, missing=0.08):
    """Three populations, and runs of variants in linkage."""
    rng = np.random.default_rng(seed)
    calls = rng.binomial(2, rng.uniform(0.1, 0.9, (3, variants))[np.arange(samples) % 3]).astype(np.int8)
    for j in np.flatnonzero(rng.random(variants) < 0.4):
        calls[:, j] = np.where(rng.random(samples) < 0.8, calls[:, j - 1], calls[:, j])
    calls[rng.random(calls.shape) < missing] = -1
    return calls


def write_bed(prefix, calls, *, iids=None, ids=None, children=(), chromosomes=None, alleles=None):
    samples, variants = calls.shape
    codes = np.zeros((variants, -(-samples // 4) * 4), np.uint8)
    codes[:, :samples] = np.array([3, 2, 0, 1])[calls.T]
    packed = sum(codes[:, i::4] << 2 * i for i in range(4))
    Path(f"{prefix}.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    iids = iids or [f"s{i}" for i in range(samples)]
    fam = (f"f {iid} {iids[0] if i in children else 0} 0 0 -9\n" for i, iid in enumerate(iids))
    Path(f"{prefix}.fam").write_text("".join(fam), encoding="utf-8")
    columns = (
        chromosomes or ["1"] * variants,
        ids or [f"v{j}" for j in range(variants)],
        alleles or ["A G"] * variants,
    )
    bim = (f"{c} {name} 0 {j + 1} {pair}\n" for j, (c, name, pair) in enumerate(zip(*columns, strict=True)))
    Path(f"{prefix}.bim").write_text("".join(bim))
    return prefix


def frequencies(calls):
    return np.nanmean(np.where(calls < 0, np.nan, calls), 0) / 2


def standardised(calls, p):
    return np.where(calls < 0, 0, (calls - 2 * p) / np.sqrt(2 * p * (1 - p)))
