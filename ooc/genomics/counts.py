"""Allele frequencies and missingness."""

from typing import Any

import numpy as np
import pandas as pd

import ooc
from ooc.genomics.genotypes import Counts, Genotypes, check, founders, sample_ids
from ooc.genomics.io import text_tables
from ooc.genomics.io.matching import Named, match, upper
from ooc.genomics.io.text_tables import TableLike
from ooc.genomics.results import collected
from ooc.namespace.loops import ArrayRunner

_FREQUENCY_COLUMNS = ("ID", "REF", "ALT", "ALT_FREQS")


def counted(gt: Genotypes, runner: ArrayRunner) -> Counts:
    """The counts of `gt`, from one pass the first time."""
    check(gt)
    chosen = founders(gt)
    if gt._counts is None or not np.array_equal(chosen, gt._founders):
        # Weights, unlike a subset of the samples, leave the calls packed until they reach the device.
        groups = np.stack([np.ones_like(chosen), chosen], 1).astype(np.int8)
        parts = [ooc.matmul(x.T, groups, dtype=np.int32) for x in (gt.calls, gt.calls < 0)]
        total, missing = (x.T.astype(np.int64) for x in collected(runner, parts))
        alt = total + missing
        gt._counts = Counts(missing[0], alt[0], chosen.sum() - missing[1], alt[1])
        gt._founders = chosen
    return gt._counts


def _founder_frequency(counts: Counts) -> np.ndarray:
    return counts.founder_alt / np.where(counts.founder_calls, 2 * counts.founder_calls, np.nan)


def frequency(gt: Genotypes, *, dtype: Any = None, **options: Any) -> pd.DataFrame:
    r"""Each variant's ALT frequency among founders, in the table of `plink2 --freq`.

    Args:
        gt: Genotypes from `ooc.genomics.open`.
        dtype: Ignored, since the counts are exact.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> ooc.genomics.frequency(gt[:3])["ALT_FREQS"].round(2).tolist()
        [0.33, 0.33]
    """
    counts = counted(gt, ArrayRunner("frequency", options))
    table = gt.variants[["CHROM", "ID", "REF", "ALT"]]
    return table.assign(ALT_FREQS=_founder_frequency(counts), OBS_CT=2 * counts.founder_calls)


def missingness(gt: Genotypes, *, dtype: Any = None, **options: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    r"""The missing calls of each sample and of each variant, in the two tables of `plink2 --missing`.

    Args:
        gt: Genotypes from `ooc.genomics.open`.
        dtype: Ignored, since the counts are exact.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> by_sample, by_variant = ooc.genomics.missingness(gt)
        >>> by_variant["MISSING_CT"].tolist()
        [0, 0]
    """
    check(gt)
    runner, missing = ArrayRunner("missingness", options), gt.calls < 0
    by_sample, by_variant = collected(runner, [missing.sum(axis, dtype=np.int32) for axis in (1, 0)])

    def table(ids: pd.DataFrame, counts: np.ndarray, total: int) -> pd.DataFrame:
        return ids.assign(MISSING_CT=counts.astype(np.int64), OBS_CT=total, F_MISS=counts / total)

    samples, variants = gt.shape
    return table(sample_ids(gt), by_sample, variants), table(
        gt.variants[["CHROM", "ID"]], by_variant, samples
    )


def alt_frequency(
    gt: Genotypes, freq: TableLike | None, runner: ArrayRunner, among: np.ndarray | None = None
) -> np.ndarray:
    """The frequency of each variant, or of those `among`: from `freq` or else counted, and 0.5 if unknown."""
    check(gt)
    among = np.arange(gt.shape[1]) if among is None else among
    if freq is not None:
        p = _looked_up(gt, freq, among)
    elif not founders(gt).any():
        raise ValueError(
            "No sample is a founder (0 for both parents), so there are no allele frequencies. Pass freq=, "
            'or count every sample by setting gt.samples[["PAT", "MAT"]] = "0" after opening.'
        )
    elif 8 * len(among) < gt.shape[1]:
        # A score of a few variants should not read all the others.
        p = _founder_frequency(counted(gt[:, among], runner))
    else:
        p = _founder_frequency(counted(gt, runner))[among]
    return np.nan_to_num(p, nan=0.5)


def _looked_up(gt: Genotypes, freq: TableLike, among: np.ndarray) -> np.ndarray:
    keys = ("id", "ref", "alt", "altfreqs")
    with text_tables.opened(
        freq, "freq", lambda found: found.issuperset(keys), _FREQUENCY_COLUMNS, ""
    ) as table:
        *texts, number = (table.keys.index(key) for key in keys)
        rows = table.read(texts, [number])
    (ids, ref, alt), values = rows.texts.values(), rows.numbers[:, 0]
    if (wrong := (values < 0) | (values > 1)).any():
        row = int(wrong.argmax())
        raise ValueError(f"{rows.place(row)}: the frequency {values[row]} is not between 0 and 1.")
    ours = Named(*(gt.variants[name].to_numpy(object) for name in ("ID", "ALT", "REF")))
    # The same variants in the same order need no ids.
    if (
        np.array_equal(ids, ours.ids)
        and (upper(alt) == upper(ours.alleles)).all()
        and (upper(ref) == upper(ours.others)).all()
    ):
        return values[among]
    ours = Named(*(column[among] for column in ours[:3]))  # type: ignore[index]
    listed = pd.DataFrame({"ID": ids, "REF": ref, "ALT": alt})
    found = match(ours, listed, lambda _: rows.name, repeats=True)
    if found.skipped:
        at = np.setdiff1d(np.arange(len(ours.ids)), found.rows)[0]
        raise ValueError(
            f"{rows.name} has no frequency for {sum(found.skipped.values())} variants, such as "
            f"{ours.ids[at]!r} with the alleles {gt.variants['REF'][among[at]]} and "
            f"{ours.alleles[at]}. Leave them out with gt[:, mask], or count frequencies on the same "
            "variants. Those without ids need the same rows in the same order."
        )
    return np.where(found.flipped, 1 - values[found.variants], values[found.variants])
