"""Principal components of genotypes, and the projection of other samples on them."""

import operator
import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import ooc
from ooc.array import Array
from ooc.genomics.genotypes import Genotypes, check, float_type, sample_ids, taken
from ooc.genomics.io.matching import match, named_by
from ooc.genomics.io.text_tables import TableLike
from ooc.genomics.relationship import relationship, scaled, scaling_frequency, shared_calls
from ooc.genomics.results import collected
from ooc.linalg.operands import runner_for
from ooc.linalg.truncated import leading_eigenpairs, leading_triplets, require_room_for_triplets
from ooc.namespace.loops import ArrayRunner

# Up to here, the relationship matrix costs less than the passes that an iteration makes over the calls.
# The benchmark job "pca" is on this side of it.
_FEW_SAMPLES = 8192


class Components:
    r"""`values` and unit-length `vectors` (samples x k) of the relationship matrix, largest first.

    `loadings` is the lazy variants x k `z.T @ vectors / sqrt(variants * values)`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> found = ooc.genomics.pca(gt, 1)
        >>> found.vectors.shape, found.loadings.shape
        ((4, 1), (2, 1))
    """

    def __init__(
        self, gt: Genotypes, p: np.ndarray, mean_impute: bool, values: np.ndarray, vectors: np.ndarray
    ) -> None:
        self.values, self.vectors = values, vectors
        self.samples, self.variants = sample_ids(gt), gt.variants
        self._gt, self._p, self._mean_impute = gt, p, mean_impute
        # A component whose value is rounding error has no direction among the variants.
        real = values > values[0] * np.finfo(values.dtype).eps
        self._inverse_singular = (1 / np.sqrt(np.where(real, values * gt.shape[1], np.inf))).astype(
            values.dtype
        )
        self.loadings: Array = scaled(gt.calls, p, values.dtype).T @ (vectors * self._inverse_singular)

    def __repr__(self) -> str:
        return f"<{len(self.values)} principal components of {len(self.samples)} samples>"

    def project(self, other_gt: Genotypes, **options: Any) -> np.ndarray:
        r"""Other samples' coordinates on the scale of `vectors`, which the original samples get back.

        Variants are matched by id and alleles, and scaled by the original frequencies. Those that
        `other_gt` lacks count as missing calls.

        Args:
            other_gt: The genotypes of the samples to place.
            **options: `memory`, `scratch` and the other options of `ooc.config`.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
            >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
            >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
            >>> gt = ooc.genomics.open("g")
            >>> abs(ooc.genomics.pca(gt, 1).project(gt)[0]).round(2)
            array([0.6], dtype=float32)
        """
        check(other_gt)
        runner = ArrayRunner("project", options)
        ours, calls, dtype = np.arange(len(self.variants)), other_gt.calls, self.values.dtype
        if not other_gt.variants.equals(self.variants):
            found = match(named_by(self.variants), other_gt.variants, lambda _: "The projected genotypes")
            if not len(found.rows):
                raise ValueError("The projected genotypes share no variant, by id and alleles, with the PCA.")
            if found.skipped:
                warnings.warn(
                    f"The projected genotypes lack {len(ours) - len(found.rows)} of the PCA's {len(ours)} "
                    "variants, which count as missing calls.",
                    stacklevel=2,
                )
            ours, calls = found.rows, taken(calls, found.variants, 1)
            calls = ooc.where(found.flipped & (calls >= 0), 2 - calls, calls)
        z = scaled(calls, self._p[ours], dtype)
        if self._mean_impute:
            self.loadings = runner.persist(self.loadings)
            coordinates = z @ taken(self.loadings, ours, 0) * self._inverse_singular
        else:
            original = taken(self._gt.calls, ours, 1)
            related = z @ scaled(original, self._p[ours], dtype).T / shared_calls(calls, original, dtype)
            coordinates = related @ (self.vectors * self._inverse_singular**2 * len(self.variants))
        return collected(runner, [coordinates])[0]


def pca(
    gt: Genotypes,
    k: int,
    *,
    mean_impute: bool = True,
    freq: TableLike | None = None,
    dtype: DTypeLike = np.float32,
    **options: Any,
) -> Components:
    r"""The top `k` eigenpairs of `grm(gt, mean_impute=mean_impute)`, as `plink2 --pca`.

    With `mean_impute` the samples x samples matrix is not needed, and is formed only if it is small.

    Args:
        gt: Genotypes from `ooc.genomics.open`.
        k: How many components.
        mean_impute: As for `grm`.
        freq: An `.afreq` file, or a table from `frequency`. By default frequencies are counted in `gt`.
        dtype: np.float32 or np.float64, for the arithmetic.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Returns:
        The components, with `values`, `vectors`, `loadings` and `project`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> ooc.genomics.pca(gt, 1).values.round(2)
        array([5.24], dtype=float32)
    """
    check(gt)
    dtype, k = float_type(dtype), operator.index(k)
    samples, variants = gt.shape
    if not 1 <= k <= min(gt.shape):
        raise ValueError(
            f"k={k} is impossible for {samples} samples x {variants} variants. Pass 1 to {min(gt.shape)}."
        )
    runner = runner_for("pca", options)
    fits = samples**2 * dtype.itemsize <= runner.budget // 4
    from_calls = mean_impute and not (fits and samples <= min(_FEW_SAMPLES, variants))
    # Before the pass that counts frequencies.
    if from_calls:
        require_room_for_triplets(runner, gt.shape, dtype, k)
    else:
        runner.require_disk(samples**2 * dtype.itemsize, f"the relationship matrix of {samples} samples")
    p = scaling_frequency(gt, freq, runner)
    if from_calls:
        u, s, _ = leading_triplets(runner, scaled(gt.calls, p, dtype), k)
        vectors, singular = collected(runner, [u, s])
        values = singular**2 / variants
    else:
        matrix = runner.persist(relationship(gt, p, mean_impute, dtype))
        if not mean_impute:
            _require_shared_calls(gt, collected(runner, [ooc.isnan(matrix).sum(1)])[0])
        values, vectors = collected(runner, leading_eigenpairs(runner, matrix, k))
    # Signs are arbitrary, so choose them in a way that does not depend on the budget.
    vectors = vectors * np.sign(vectors[abs(vectors).argmax(0), np.arange(k)])
    return Components(gt, p, mean_impute, values, vectors)


def _require_shared_calls(gt: Genotypes, undefined: np.ndarray) -> None:
    if undefined.any():
        raise ValueError(
            f"The sample {gt.samples['IID'][undefined.argmax()]!r} shares no called variant with "
            f"{undefined.max()} samples, so their relationship is undefined. Leave out samples with many "
            "missing calls, or pass mean_impute=True."
        )
