"""Read the weights of polygenic scores: PLINK's score files and the PGS Catalog's."""

import re
import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ooc.genomics.io import text_tables
from ooc.genomics.io.matching import Named, sites
from ooc.genomics.io.text import MISSING
from ooc.genomics.io.text_tables import Rows, TableLike, TextTable

_ID = ("id", "rsid", "snp", "snpid", "variantid", "variant", "markername", "marker")
_ALLELE = ("effectallele", "allele", "a1", "ea", "allele1", "riskallele", "alt")
_CHROM, _POS = (
    ("hmchr", "chrname", "chrom", "chr", "chromosome"),
    ("hmpos", "chrposition", "pos", "bp", "position"),
)
_NOT_ADDITIVE = ("isdominant", "isrecessive", "ishaplotype", "isdiplotype", "isinteraction")
_OTHER_ALLELE = ("otherallele", "a2", "allele2", "oa", "nea", "ref")
_STATISTICS = ("se", "p", "pval", "pvalue", "n", "obsct", "tstat", "freq", "af", "eaf", "maf", "info")
# What tables of effects hold besides weights.
_ANNOTATIONS = frozenset(
    (*_ID, *_ALLELE, *_OTHER_ALLELE, *_CHROM, *_POS, *_STATISTICS, "hmrsid", "cm", "gene", "test", "errcode")
)
_RATIOS = ("or", "oddsratio", "hr")
# Where ALLELE names the allele, these are numbered scores or traits.
_SCORES_BESIDE_ALLELE = ("a1", "a2", "ea", "oa")
# Annotations that are also traits: atrial fibrillation, heart rate, blood pressure and cardiomyopathy.
_ALSO_TRAITS = ("af", "hr", "bp", "cm")


class Weights(NamedTuple):
    named: Named
    # The names of the scores, which are the columns of `rows.numbers`.
    scores: list[str]
    rows: Rows
    additive: np.ndarray


def _has_keys(keys: set[str]) -> bool:
    located = not keys.isdisjoint((*_ID, "hmrsid")) or not (keys.isdisjoint(_CHROM) or keys.isdisjoint(_POS))
    return located and not keys.isdisjoint(_ALLELE)


def read_weights(source: TableLike, what: str, dtype: DTypeLike | None) -> Weights:
    """The table's variants and, unless `dtype` is None, its weights."""
    with text_tables.opened(source, what, _has_keys, ("ID", "ALLELE"), "SCORE") as table:
        groups = (_ID, ["hmrsid"], _ALLELE, ["otherallele"], _CHROM, _POS, *([key] for key in _NOT_ADDITIVE))
        columns = [table.find(spellings) for spellings in groups]
        scores = {} if dtype is None else _score_columns(table)
        rows = table.read([i for i in columns if i is not None], list(scores), dtype or np.float32)
    given, harmonised, alleles, others, chrom, position, *flags = (
        None if i is None else rows.texts[i] for i in columns
    )
    assert alleles is not None
    ids = np.full(len(alleles), "", object) if given is None else given
    if harmonised is not None:
        ids = np.where(_is_missing(harmonised), ids, harmonised)
    if others is not None:
        # The catalogue lists several, with slashes, where it could not tell.
        others = np.where(_is_missing(others) | np.array(["/" in x for x in others], bool), "", others)
    additive = np.ones(len(ids), bool)
    for flag in flags:
        if flag is not None:
            additive &= np.array([x.lower() not in ("true", "t", "1", "yes") for x in flag], bool)
    located = None if chrom is None or position is None else sites(chrom, position)
    return Weights(Named(ids, alleles, others, located), list(scores.values()), rows, additive)


def _is_missing(cells: np.ndarray) -> np.ndarray:
    return np.array([cell.lower() in MISSING for cell in cells], bool)


def _score_columns(table: TextTable) -> dict[int, str]:
    effects = {i: table.names[i] for i, key in enumerate(table.keys) if key.startswith("effectweight")}
    if len(effects) == 1 and (found := re.search(r"pgs[ _]id\s*=\s*(\w+)", "".join(table.comments), re.I)):
        return dict.fromkeys(effects, found[1])
    if effects:
        return effects
    if "dosage0weight" in table.keys:
        raise ValueError(f"{table.name} has a weight for each dosage. Only additive scores are supported.")
    scores = {
        i: name
        for i, (name, key) in enumerate(zip(table.names, table.keys, strict=True))
        if name
        and key not in _RATIOS
        and (key not in _ANNOTATIONS or (key in _SCORES_BESIDE_ALLELE and "allele" in table.keys))
    }
    if not scores:
        advice = "Odds ratios do not add up: give their logarithms." if table.find(_RATIOS) else "Add one."
        raise ValueError(f"{table.name} has no column of weights among {', '.join(table.names)}. {advice}")
    if table.find(("beta", "weight", *_CHROM)) is None:
        for name, key in zip(table.names, table.keys, strict=True):
            if key in _ALSO_TRAITS:
                warnings.warn(
                    f"{table.name}: left out {name!r}, as an annotation. If it is a score, rename it.",
                    stacklevel=4,
                )
    return {i: scores[i] for i in table.without_remarks(list(scores))}
