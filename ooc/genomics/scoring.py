"""Polygenic scores."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

import ooc
from ooc.array import Array
from ooc.genomics.counts import alt_frequency
from ooc.genomics.genotypes import Genotypes, check, float_type, sample_ids, taken
from ooc.genomics.io.matching import Match, Named, match
from ooc.genomics.io.text_tables import TableLike
from ooc.genomics.io.weights import Weights, read_weights
from ooc.genomics.results import collected
from ooc.namespace.loops import ArrayRunner


def score(
    gt: Genotypes,
    weights: TableLike,
    *,
    mean_impute: bool = True,
    freq: TableLike | None = None,
    dtype: DTypeLike = np.float32,
    **options: Any,
) -> pd.DataFrame:
    r"""Each sample's sum and average of weights times allele dosages, as `plink2 --score`.

    Skipped rows of `weights` are counted by reason in a warning and in the result's `attrs["skipped"]`.

    Args:
        gt: Genotypes from `ooc.genomics.open`.
        weights: A file or a table with an id, an allele and a column for each score.
        mean_impute: Whether a missing call counts as twice the allele's frequency, instead of being left out.
        freq: An `.afreq` file, or a table from `frequency`. By default frequencies are counted in `gt`.
        dtype: np.float32 or np.float64, for the arithmetic.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> _ = Path("w.txt").write_text("ID ALLELE HEIGHT\nrs1 A 1\nrs2 C 10\n")
        >>> ooc.genomics.score(gt, "w.txt")["HEIGHT_SUM"].tolist()
        [0.0, 10.0, 12.0, 22.0]
    """
    check(gt)
    runner, dtype = ArrayRunner("score", options), float_type(dtype)
    table = read_weights(weights, "weights", dtype)
    found = _matched(gt, table)
    # In the order of the genotypes, which are the larger input.
    order = np.argsort(found.variants, kind="stable")
    found = Match(found.rows[order], found.variants[order], found.flipped[order], found.skipped)
    values = table.rows.numbers
    if len(bad := np.intersect1d(np.flatnonzero(~np.isfinite(values).all(1)), found.rows)):
        name = table.scores[np.isfinite(values[bad[0]]).argmin()]
        raise ValueError(
            f"{table.rows.place(bad[0])}: the weight {name!r} is missing. Write 0, or remove the row."
        )
    # Before the pass that counts frequencies.
    runner.require_disk(gt.shape[0] * len(table.scores) * dtype.itemsize, "the scores of all samples")
    calls = taken(gt.calls, found.variants, 1)
    dosage = _dosages(gt, found, mean_impute, freq, dtype, runner)
    # With s = -1 where REF is named, the dosage of a call is 1 + s(g - 1), and a missing call has g = -1.
    signs = np.stack([np.where(found.flipped, -1, 1), np.ones(len(order))], 1).astype(np.int8)
    tallies = [ooc.matmul(x, signs, dtype=np.int32) for x in (calls, calls < 0)]
    sums, total, missing = collected(runner, [dosage @ taken(ooc.asarray(values), found.rows, 0), *tallies])
    called = len(order) - missing[:, 1].astype(np.int64)
    named = called + total[:, 0] - signs[:, 0].sum() + 2 * missing[:, 0]
    denominator = np.full_like(called, 2 * len(order)) if mean_impute else 2 * called
    averages = sums / np.where(denominator, denominator, np.nan).astype(dtype)[:, None]
    parts = [
        sample_ids(gt).assign(ALLELE_CT=2 * called, DENOM=denominator, NAMED_ALLELE_DOSAGE_SUM=named),
        pd.DataFrame(averages, columns=[f"{name}_AVG" for name in table.scores]),
        pd.DataFrame(sums, columns=[f"{name}_SUM" for name in table.scores]),
    ]
    result = pd.concat(parts, axis=1)
    result.attrs.update(matched=len(order), skipped=found.skipped)
    return result


def apply_weights(
    gt: Genotypes,
    w: Any,
    variants: TableLike,
    *,
    mean_impute: bool = True,
    freq: TableLike | None = None,
    dtype: DTypeLike = np.float32,
    **options: Any,
) -> Array:
    r"""The lazy samples x scores sums for a variants x scores matrix `w` of any size.

    Args:
        gt: Genotypes from `ooc.genomics.open`.
        w: The weights, as an array or a path.
        variants: A file or a table with the id and the allele of each row of `w`, matched as in `score`.
        mean_impute: Whether a missing call counts as twice the allele's frequency, instead of being left out.
        freq: An `.afreq` file, or a table from `frequency`. By default frequencies are counted in `gt`.
        dtype: np.float32 or np.float64, for the arithmetic.
        **options: `memory`, `scratch` and the other options of `ooc.config`. They serve to open `w` and to
            count frequencies.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> _ = Path("rows.txt").write_text("ID ALLELE\nrs1 A\nrs2 C\n")
        >>> ooc.genomics.apply_weights(gt, np.array([1, 10]), "rows.txt").tolist()
        [0.0, 10.0, 12.0, 22.0]
    """
    check(gt)
    runner, dtype = ArrayRunner("apply_weights", options), float_type(dtype)
    if isinstance(w, str) or hasattr(w, "__fspath__"):
        w = ooc.open(w, storage_options=runner.options.storage_options)
    w = ooc.asarray(w)
    table = read_weights(variants, "variants", None)
    if w.ndim not in (1, 2) or w.shape[0] != len(table.additive):
        raise ValueError(
            f"{table.rows.name} has {len(table.additive)} rows, but w has shape {w.shape}. It needs one row "
            "for each, and a column for each score."
        )
    found = _matched(gt, table)
    return _dosages(gt, found, mean_impute, freq, dtype, runner) @ taken(w, found.rows, 0).astype(dtype)


def _matched(gt: Genotypes, table: Weights) -> Match:
    kept, rows = np.flatnonzero(table.additive), table.rows
    named = Named(*(None if column is None else column[kept] for column in table.named))  # type: ignore[arg-type]
    found = match(named, gt.variants, lambda row: rows.place(int(kept[row])))
    skipped, total = found.skipped, len(table.additive)
    if len(kept) < total:
        skipped = {**skipped, "not additive": total - len(kept)}
    reasons = ", ".join(f"{count} {reason}" for reason, count in skipped.items()) or "it is empty"
    if not len(found.rows):
        raise ValueError(
            f"{rows.name} matches no variant ({reasons}). The genotypes have ids such as "
            f"{gt.variants['ID'][0]!r}; check that both use the same ids and genome build."
        )
    if skipped:
        warnings.warn(
            f"{rows.name}: skipped {total - len(found.rows)} of {total} rows ({reasons}).", stacklevel=3
        )
    return Match(kept[found.rows], found.variants, found.flipped, skipped)


def _dosages(
    gt: Genotypes,
    found: Match,
    mean_impute: bool,
    freq: TableLike | None,
    dtype: np.dtype,
    runner: ArrayRunner,
) -> Array:
    """Samples x matched rows: the copies of the named allele."""
    calls = taken(gt.calls, found.variants, 1)
    fill = np.zeros(len(found.rows))
    if mean_impute:
        p = alt_frequency(gt, freq, runner, found.variants)
        fill = 2 * np.where(found.flipped, 1 - p, p)
    return ooc.where(calls < 0, fill.astype(dtype), ooc.where(found.flipped, 2 - calls, calls).astype(dtype))
