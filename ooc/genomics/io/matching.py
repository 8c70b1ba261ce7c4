"""Find the variants that the rows of another table name, and which of their alleles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ooc.genomics.io.text import MISSING

_NO_ID = frozenset({"NaN"}.union(*((word, word.upper(), word.title()) for word in MISSING)))
# PLINK 1 writes 0, and PLINK 2 a point, for an allele that was never seen.
_UNKNOWN_ALLELES = ("", "0", ".")
_CHROMOSOMES = {"23": "X", "24": "Y", "26": "MT", "M": "MT"}


class Named(NamedTuple):
    """Rows that each name an allele of a variant. All fields are vectors of strings."""

    ids: np.ndarray
    alleles: np.ndarray
    # The variant's other allele, which has to agree where it is known.
    others: np.ndarray | None = None
    # From `sites`. They stand in where a row or a variant has no id.
    sites: np.ndarray | None = None


class Match(NamedTuple):
    # For each row that was found, in the order of the rows: its number, its variant and whether it names REF.
    rows: np.ndarray
    variants: np.ndarray
    flipped: np.ndarray
    # How many rows were not, for each reason.
    skipped: dict[str, int]


def upper(alleles: Any) -> np.ndarray:
    codes, distinct = pd.factorize(np.asarray(alleles, object), use_na_sentinel=False)
    return np.array([str(allele).upper() for allele in distinct], object)[codes]


def sites(chromosomes: Any, positions: Any) -> np.ndarray:
    """A key for each place in the genome, however its chromosome is spelled."""
    names = (name.removeprefix("CHR") for name in upper(chromosomes))
    keys = [f"{_CHROMOSOMES.get(name, name)}:{at}" for name, at in zip(names, list(positions), strict=True)]
    return np.array(keys, object)


def named_by(variants: pd.DataFrame) -> Named:
    """The ALT alleles of a table of variants."""
    ids, alt, ref = (variants[name].to_numpy(object) for name in ("ID", "ALT", "REF"))
    return Named(ids, alt, ref, sites(variants["CHROM"], variants["POS"]))


def match(
    named: Named, variants: pd.DataFrame, place: Callable[[int], str], *, repeats: bool = False
) -> Match:
    """The variant of each row. Unless `repeats`, two rows may not name the same allele of one."""
    row, variant = _candidates(named, variants)
    known = len(np.unique(row))
    allele, alt, ref = (
        upper(named.alleles)[row],
        upper(variants["ALT"])[variant],
        upper(variants["REF"])[variant],
    )
    same, flipped = allele == alt, allele == ref
    if named.others is not None:
        other = upper(named.others)[row]
        same = _agree(allele, alt, other, ref)
        flipped = _agree(allele, ref, other, alt)
    fits = same | flipped
    row, variant, flipped = row[fits], variant[fits], ~same[fits]

    def label(at: int) -> str:
        return named.ids[at] if named.sites is None or named.ids[at] not in _NO_ID else named.sites[at]

    if len(twice := np.flatnonzero(np.diff(row) == 0)):
        at = row[twice[0]]
        raise ValueError(
            f"{place(at)}: {label(at)!r} with the allele {named.alleles[at]!r} fits {(row == at).sum()} "
            "variants. Make their ids unique, or leave out all but one with gt[:, mask]."
        )
    keys = pd.Index(2 * variant + flipped)
    if not repeats and keys.has_duplicates:
        second = keys.duplicated().argmax()
        at, first = row[second], row[(keys == keys[second]).argmax()]
        raise ValueError(
            f"{place(at)}: {label(at)!r} with the allele {named.alleles[at]!r} is repeated (first at "
            f"{place(first).rpartition(', ')[2]}). Keep one of the rows."
        )
    skipped = {"unknown id": len(named.ids) - known, "unknown allele": known - len(row)}
    return Match(row, variant, flipped, {reason: count for reason, count in skipped.items() if count})


def _agree(first: np.ndarray, to_first: np.ndarray, second: np.ndarray, to_second: np.ndarray) -> np.ndarray:
    """Whether one pair of alleles is equal, and the other equal or not known."""

    def unknown(*sides: np.ndarray) -> np.ndarray:
        return np.any([pd.Index(side, dtype=object).isin(_UNKNOWN_ALLELES) for side in sides], axis=0)

    first_equal, second_equal = first == to_first, second == to_second
    first_open, second_open = unknown(first, to_first), unknown(second, to_second)
    return (first_equal & (second_equal | (second_open & ~first_open))) | (
        second_equal & first_open & ~second_open
    )


def _candidates(named: Named, variants: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of a row and a variant with its id, sorted by row."""

    def joined(row_keys: np.ndarray, rows: np.ndarray, keys: np.ndarray, among: np.ndarray) -> np.ndarray:
        left = pd.DataFrame({"key": pd.Series(row_keys[rows], dtype=object), "row": np.flatnonzero(rows)})
        right = pd.DataFrame({"key": pd.Series(keys[among], dtype=object), "variant": np.flatnonzero(among)})
        return left.merge(right, on="key")[["row", "variant"]].to_numpy(np.int64)

    ids = variants["ID"].to_numpy(object)
    row_has_id, has_id = ~pd.Index(named.ids).isin(_NO_ID), ~pd.Index(ids).isin(_NO_ID)
    if named.sites is None:
        # With no position to go by, a word such as NA that each side has once is an id like any other.
        words = list((_once(named.ids[~row_has_id]) & _once(ids[~has_id])) - {"", "."})
        row_has_id, has_id = row_has_id | pd.Index(named.ids).isin(words), has_id | pd.Index(ids).isin(words)
    pairs = joined(named.ids, row_has_id, ids, has_id)
    if named.sites is not None and not (row_has_id.all() and has_id.all()):
        left_over = row_has_id.copy()
        left_over[pairs[:, 0]] = False
        ours = sites(variants["CHROM"], variants["POS"])
        by_site = joined(named.sites, ~row_has_id, ours, np.ones(len(ids), bool))
        pairs = np.concatenate([pairs, by_site, joined(named.sites, left_over, ours, ~has_id)])
    pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
    return pairs[:, 0], pairs[:, 1]


def _once(ids: np.ndarray) -> set[str]:
    return set(pd.Series(ids).drop_duplicates(keep=False))
