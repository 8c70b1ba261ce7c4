"""Read phenotypes and covariates, and put their rows in the order of the samples."""

import unicodedata
import warnings
from contextlib import AbstractContextManager

import numpy as np
import pandas as pd

from ooc.genomics.genotypes import Genotypes
from ooc.genomics.io import text_tables
from ooc.genomics.io.text import MISSING
from ooc.genomics.io.text_tables import Numbers, Rows, TableLike, TextTable

_IID = ("iid", "individualid", "sampleid", "sample", "individual", "id", "eid", "subjectid", "subject")
_FID = ("fid", "familyid", "family")
_PEDIGREE = ("sid", "pat", "mat")
_PLINK_MISSING = -9


def _opened(source: TableLike, what: str) -> AbstractContextManager[TextTable]:
    return text_tables.opened(
        source, what, lambda keys: not keys.isdisjoint(_IID), ("FID", "IID"), what.upper()
    )


def _value_columns(table: TextTable) -> list[int]:
    ids = table.find(_IID), table.find(_FID)
    wanted = [
        i for i, name in enumerate(table.names) if name and i not in ids and table.keys[i] not in _PEDIGREE
    ]
    if not wanted:
        raise ValueError(f"{table.name} has no column besides the ids.")
    return wanted


def column_names(source: TableLike, what: str) -> list[str]:
    with _opened(source, what) as table:
        return [table.names[i] for i in table.without_remarks(_value_columns(table))]


def read_samples(source: TableLike, gt: Genotypes, what: str, *, categories: bool = False) -> pd.DataFrame:
    """The table's values with one row for each sample of `gt`, NaN where there is none.

    With `categories`, a column of words becomes an indicator for each word but the commonest.
    """
    with _opened(source, what) as table:
        iid, fid, wanted = table.find(_IID), table.find(_FID), _value_columns(table)
        assert iid is not None
        wanted = wanted if categories else table.without_remarks(wanted)
        rows = table.read([i for i in (fid, iid) if i is not None] + wanted, [])
    found = _rows_of_samples(rows, None if fid is None else rows.texts[fid], rows.texts[iid], gt)
    columns, converter = {}, Numbers()
    for i in wanted:
        name, cells = table.names[i], rows.texts[i]
        if categories and (indicators := _indicators(name, cells, found)) is not None:
            _warn_of_respellings(rows, name, cells)
            columns.update(indicators)
            continue
        values = converter.convert(cells, name, rows.place)
        coded = values == _PLINK_MISSING
        if coded.any() and ((abs(values - _PLINK_MISSING) <= 1) & ~coded).any():
            warnings.warn(
                f"{rows.place(int(coded.argmax()))}: -9 in the column {name!r} counts as missing, as in "
                "PLINK, though other values are near it. If it is a measurement, write -9.000001.",
                stacklevel=3,
            )
        columns[name] = np.where((found < 0) | coded[found], np.nan, values[found])
    converter.finish()
    return pd.DataFrame(columns)


def _indicators(name: str, cells: np.ndarray, found: np.ndarray) -> dict[str, np.ndarray] | None:
    words = [word for word in pd.unique(cells) if word.lower() not in MISSING and word != str(_PLINK_MISSING)]
    if not text_tables.are_words(words):
        return None
    values = pd.Series(cells[found]).where((found >= 0) & pd.Series(cells[found]).isin(words))
    levels = list(values.value_counts().index)
    return {
        f"{name}={level}": np.where(values.isna(), np.nan, values == level)
        for level in levels[1:] or words[:1]
    }


def _warn_of_respellings(rows: Rows, name: str, cells: np.ndarray) -> None:
    """Levels such as "North" and "NORTH" are probably one, but "a" and "A" may well be two."""
    spellings: dict[str, str] = {}
    for word in pd.unique(cells):
        first = spellings.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip("."), word)
        if first != word and word.lower() not in MISSING:
            warnings.warn(
                f"{rows.place(int((cells == word).argmax()))}: {word!r} and {first!r} in the column {name!r} "
                "count as two levels. If they are one, spell them alike.",
                stacklevel=4,
            )
            return


def _rows_of_samples(rows: Rows, fids: np.ndarray | None, iids: np.ndarray, gt: Genotypes) -> np.ndarray:
    """Each sample's row, or -1."""
    ours = gt.samples["IID"].to_numpy(object)
    # PLINK writes 0 for an absent family id.
    families = (
        fids is not None and "FID" in gt.samples and (fids != "0").any() and (gt.samples["FID"] != "0").any()
    )
    if fids is not None and families:
        ours, iids = gt.samples["FID"].to_numpy(object) + "\t" + ours, fids + "\t" + iids
    known = np.flatnonzero(pd.Index(iids).isin(ours))
    index = pd.Index(iids[known])
    if index.has_duplicates:
        row = known[index.duplicated().argmax()]
        first = rows.places[(iids == iids[row]).argmax()]
        raise ValueError(
            f"{rows.place(row)}: the sample {_shown(iids[row])} is also on {rows.place_name} {first}. "
            "Keep one row for each sample."
        )
    if not len(known):
        example = f"its first is {_shown(iids[0])}" if len(iids) else "it has no rows"
        raise ValueError(
            f"{rows.name} has none of the samples' ids: {example}, and the first of the genotypes is "
            f"{_shown(ours[0])}. Ids are compared as text."
        )
    found = np.append(known, -1)[index.get_indexer(ours)]
    if (shared := pd.Index(ours).duplicated() & (found >= 0)).any():
        sample = shared.argmax()
        raise ValueError(
            f"{rows.place(found[sample])}: several samples have the id {_shown(ours[sample])}. Add a FID "
            "column, or make the ids unique."
        )
    if len(known) < len(iids) and (found < 0).any():
        row = int(np.setdiff1d(np.arange(len(iids)), known)[0])
        warnings.warn(
            f"{rows.place(row)}: {_shown(iids[row])} is not a sample. {len(iids) - len(known)} rows match no "
            f"sample, and {(found < 0).sum()} samples have no row; both are left out.",
            stacklevel=4,
        )
    return found


def _shown(key: str) -> str:
    return repr(key.replace("\t", " "))
