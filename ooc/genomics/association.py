"""Linear regression of phenotypes on each variant.

A variant's regression leaves out the samples that lack its call, so its normal equations are sums over
the called samples. Three thin products give those sums for all variants and phenotypes in one job.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from scipy import special

import ooc
from ooc.genomics.genotypes import Genotypes, check, float_type
from ooc.genomics.io.phenotypes import read_samples
from ooc.genomics.io.text_tables import TableLike
from ooc.genomics.results import row_batches
from ooc.namespace.loops import ArrayRunner

_LARGEST_VIF = 50
_ERRCODES = np.array([".", "SAMPLE_CT<=PREDICTOR_CT", "CONST_OMITTED_ALLELE", "VIF_TOO_HIGH"], object)


@dataclass
class _Model:
    """Phenotypes that are known for the same samples. Both matrices are zero for the other samples."""

    names: list[str]
    # The intercept, then the covariates with mean 0 and variance 1.
    design: np.ndarray
    # What the covariates leave of each phenotype, divided by `scales`. That changes no variant's test, and
    # keeps the sums from cancelling.
    residuals: np.ndarray
    scales: np.ndarray

    def features(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The columns to be summed over called samples: plain, times g, and times g squared."""
        x, y = self.design.astype(dtype), self.residuals.astype(dtype)
        first, second = np.triu_indices(x.shape[1])
        xy = (x[:, :, None] * y[:, None, :]).reshape(len(x), -1)
        xx = x[:, first] * x[:, second]
        return np.hstack([xx, xy, y * y]), np.hstack([x, y]), x[:, :1]

    def fit(self, plain: np.ndarray, linear: np.ndarray, square: np.ndarray) -> tuple[np.ndarray, ...]:
        """From the sums of `features`: each variant's count and error, and each phenotype's slope and SE."""
        width, phenotypes = self.design.shape[1], len(self.names)
        first, second = np.triu_indices(width)
        # The predictors are the design's, then g.
        xx = np.empty((len(plain), width + 1, width + 1))
        xx[:, first, second] = xx[:, second, first] = plain[:, : len(first)]
        xx[:, width] = xx[:, :, width] = np.hstack([linear[:, :width], square])
        xy = plain[:, len(first) : -phenotypes].reshape(-1, width, phenotypes)
        xy = np.concatenate([xy, linear[:, None, width:]], 1, dtype=np.float64)
        count = xx[:, 0, 0]
        means = xx[:, 1:, :1] / np.maximum(count, 1)[:, None, None]
        yy = plain[:, -phenotypes:] - xy[:, 0] ** 2 / np.maximum(count, 1)[:, None]
        covariance, xy = xx[:, 1:, 1:] - means * xx[:, :1, 1:], xy[:, 1:] - means * xy[:, :1]
        variances = np.diagonal(covariance, 0, 1, 2)
        # A covariate can be constant among the called samples, apart from rounding.
        flat = variances <= 64 * np.finfo(plain.dtype).eps * np.diagonal(xx, 0, 1, 2)[:, 1:]
        # The sums of g are whole numbers, so this test is exact.
        flat[:, -1] = count * xx[:, -1, -1] == xx[:, 0, -1] ** 2
        spread = np.sqrt(np.where(flat, 1, variances))[:, :, None]
        inverse, collinear = _inverted(covariance / (spread * spread.mT))
        freedom = count - width - 1
        error = np.select([freedom <= 0, flat[:, -1], collinear | flat.any(1)], [1, 2, 3])
        xy /= spread
        slopes = inverse @ xy
        unexplained = np.maximum(yy - np.einsum("vik,vik->vk", slopes, xy), 0)
        rescale = self.scales / spread[:, -1]
        rescale = np.where(error[:, None], np.nan, rescale)
        variance = unexplained * (inverse[:, -1, -1] / np.maximum(freedom, 1))[:, None]
        return count, error, slopes[:, -1] * rescale, np.sqrt(variance) * rescale


def _inverted(correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverses, and which matrices have too large a variance inflation factor to have a useful one."""
    # Gauss-Jordan elimination, since numpy.linalg gives up on a whole batch for one singular matrix.
    a, collinear = np.moveaxis(correlations, 0, -1).copy(), np.zeros(len(correlations), bool)
    for i in range(len(a)):
        # The reciprocal of a pivot is a lower bound of that predictor's factor.
        collinear |= a[i, i] < 1 / _LARGEST_VIF
        a[..., collinear] = np.eye(len(a))[..., None]
        pivot, column = a[i, i].copy(), a[:, i].copy()
        column[i], a[:, i], a[i, i] = 0, 0, 1
        a[i] /= pivot
        a -= column[:, None] * a[i]
    return np.moveaxis(a, -1, 0).copy(), collinear | (np.diagonal(a) > _LARGEST_VIF).any(1)


def _model(phenotypes: pd.DataFrame, covariates: pd.DataFrame, known: np.ndarray) -> _Model:
    name, y, covariates = phenotypes.columns[0], phenotypes.to_numpy()[known], covariates[known]
    if len(y) <= covariates.shape[1] + 2:
        raise ValueError(
            f"Only {len(y)} samples have the phenotype {name!r} and every covariate, which is too few for "
            f"{covariates.shape[1] + 2} predictors. Leave it out, or check the ids and missing values."
        )
    if (constant := np.ptp(y, axis=0) == 0).any():
        raise ValueError(
            f"The phenotype {phenotypes.columns[constant.argmax()]!r} is constant. Leave it out."
        )
    for column in covariates.columns[covariates.max() == covariates.min()]:
        warnings.warn(
            f"The covariate {column!r} is constant where {name!r} is known, and is left out.", stacklevel=3
        )
        covariates = covariates.drop(columns=column)
    x = covariates.to_numpy(np.float64)
    x = (x - x.mean(0)) / x.std(0)
    if x.size:
        factors = np.diag(np.linalg.inv(x.T @ x / len(x) + 1e-12 * np.eye(x.shape[1])))
        if (factors > _LARGEST_VIF).any():
            raise ValueError(
                f"The covariates {', '.join(covariates.columns[factors > _LARGEST_VIF])} are collinear where "
                f"{name!r} is known: their variance inflation factors exceed {_LARGEST_VIF}. Leave one out."
            )
    x, y = np.hstack([np.ones((len(x), 1)), x]), y - y.mean(0)
    residuals = y - x @ np.linalg.lstsq(x, y)[0]
    scales = residuals.std(0)
    if (explained := scales <= 1e-12 * y.std(0)).any():
        raise ValueError(
            f"The covariates determine the phenotype {phenotypes.columns[explained.argmax()]!r} exactly. Is "
            "it among them?"
        )
    design, scaled = np.zeros((len(known), x.shape[1])), np.zeros((len(known), y.shape[1]))
    design[known], scaled[known] = x, residuals / scales
    return _Model(list(phenotypes.columns), design, scaled, scales)


def gwas(
    gt: Genotypes,
    pheno: TableLike,
    covar: TableLike | None = None,
    *,
    dtype: DTypeLike = np.float32,
    **options: Any,
) -> dict[str, pd.DataFrame]:
    r"""For each phenotype, its regression on each variant's ALT count and the covariates.

    Missing calls are not imputed: a variant's regression leaves those samples out.

    Args:
        gt: Genotypes from `ooc.genomics.open`.
        pheno: A file or a table with an IID column, and a column for each phenotype.
        covar: The same for the covariates.
        dtype: np.float32 or np.float64, for the arithmetic.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Returns:
        The table of `plink2 --glm hide-covar omit-ref` for each phenotype, by its name.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> _ = Path("y.txt").write_text("IID height\na 160\nb 162\nc 170\nd 172\n")
        >>> ooc.genomics.gwas(gt, "y.txt")["height"]["BETA"].round(2).tolist()
        [5.0, 6.0]
    """
    check(gt)
    runner = ArrayRunner("gwas", options)
    dtype = float_type(dtype)
    phenotypes = read_samples(pheno, gt, "pheno")
    covariates = phenotypes[[]] if covar is None else read_samples(covar, gt, "covar", categories=True)
    known = phenotypes.notna().to_numpy() & covariates.notna().all(axis=1).to_numpy()[:, None]
    alike: dict[bytes, list[int]] = {}
    for i, column in enumerate(known.T):
        alike.setdefault(column.tobytes(), []).append(i)
    models = [_model(phenotypes.iloc[:, group], covariates, known[:, group[0]]) for group in alike.values()]

    features = list(zip(*(model.features(dtype) for model in models), strict=True))
    edges = [np.cumsum([block.shape[1] for block in blocks])[:-1] for blocks in features]
    g = ooc.maximum(gt.calls, 0)
    factors = gt.calls >= 0, g, g * g
    sums = [x.astype(dtype).T @ np.hstack(blocks) for x, blocks in zip(factors, features, strict=True)]
    fits: list[list[tuple[np.ndarray, ...]]] = [[] for _ in models]
    for batch in row_batches(runner, sums):
        shares = [np.split(x, at, axis=1) for x, at in zip(batch, edges, strict=True)]
        for model, done, *own in zip(models, fits, *shares, strict=True):
            done.append(model.fit(*own))

    results = {}
    start = gt.variants[["CHROM", "POS", "ID", "REF", "ALT"]].assign(A1=gt.variants["ALT"], TEST="ADD")
    for model, done in zip(models, fits, strict=True):
        count, error, slopes, errors = map(np.concatenate, zip(*done, strict=True))
        shared, codes = start.assign(OBS_CT=count.astype(np.int64)), pd.Series(_ERRCODES[error], dtype=str)
        freedom = count - model.design.shape[1] - 1
        for name, beta, se in zip(model.names, slopes.T, errors.T, strict=True):
            with np.errstate(divide="ignore", invalid="ignore"):
                t = beta / se
            p = 2 * special.stdtr(freedom, -abs(t))
            results[name] = shared.assign(BETA=beta, SE=se, T_STAT=t, P=p, ERRCODE=codes)
    return {name: results[name] for name in phenotypes.columns}
